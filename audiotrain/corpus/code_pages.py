"""Guessing which Windows code page a text is in."""

import codecs
import re

WESTERN = "cp1252"
CODE_PAGES = [
    "cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257",
    "cp874", "cp932", "gb18030", "cp949", "big5",
]  # fmt: skip
# French, Spanish, German, Portuguese, Italian and the Nordic languages.
WESTERN_ALPHABETS = ("àâæçéèêëîïôœùûüÿ", "áéíñóúü¿¡", "äöüßé", "áàâãçéêíóôõú", "àèéìòù", "åäöæøé")
ASCII_OR_SYMBOL = re.compile(r"[\x00-\x7f‘’“”„–—…«»€£°©®™•\xa0]")
THREE_ACCENTS_IN_A_ROW = re.compile(rb"[\xc0-\xff]{3}")  # That is a word in another script.


def guess_code_page(sample: bytes) -> str:
    # Statistics mislead on a few accents. Those that all belong to one Western alphabet are taken as such.
    if _is_one_western_alphabet(sample):
        return WESTERN
    import chardet  # Slow to import, and rarely needed.

    detected = chardet.detect(sample, include_encodings=CODE_PAGES)["encoding"]
    return codecs.lookup(detected or WESTERN).name


def _is_one_western_alphabet(sample: bytes) -> bool:
    if THREE_ACCENTS_IN_A_ROW.search(sample):
        return False
    text = sample.decode(WESTERN, errors="replace").lower()
    accented_letters = set(ASCII_OR_SYMBOL.sub("", text))
    return any(accented_letters <= set(alphabet) for alphabet in WESTERN_ALPHABETS)
