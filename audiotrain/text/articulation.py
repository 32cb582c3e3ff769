"""How each sound of the IPA is made. Sounds that are made alike share what is learnt of them, so rare ones gain."""

import unicodedata

# The letters that have each trait.
TRAITS = {
    "voiced": "bdɖɟɡgɢmɱnɳɲŋɴrʀɾɽβvðzʒʐʝɣʁʕɦɮʑʋɹɻjɰwɥlɫɭʎ",
    # Manner
    "plosive": "pbtdʈɖcɟkɡgqɢʔ",
    "nasal": "mɱnɳɲŋɴ",
    "fricative": "ɸβfvθðszʃʒʂʐɕʑçʝxɣχʁħʕhɦɬɮ",
    "sibilant": "szʃʒʂʐɕʑ",
    "approximant": "ʋɹɻjɰwɥlɫɭʎ",
    "lateral": "lɫɭʎɬɮ",
    "rhotic": "rʀɾɽɹɻʁɚɝɜ",
    "tap": "rʀɾɽ",
    # Place
    "labial": "pbmɱɸβfvʋwɥ",
    "dental": "fvɱʋθð",
    "alveolar": "tdnrɾθðszɬɮɹlɫ",
    "postalveolar": "ʃʒʈɖɳɽʂʐɻɭɕʑ",
    "palatal": "cɟɲçʝjɥʎɕʑ",
    "velar": "kɡgŋxɣɰwɫqɢɴʀχʁ",
    "glottal": "ʔhɦħʕ",
    # Vowels. One between two heights or places has both.
    "vowel": "iyɨʉɯuɪʏʊᵻeøɘɵɤoəɚɛœɜɝɞʌɔæɐaɶɑɒ",
    "close": "iyɨʉɯuɪʏʊᵻjwɥɰ",
    "close-mid": "ɪʏʊᵻeøɘɵɤoəɚ",
    "open-mid": "əɚɛœɜɝɞʌɔæɐ",
    "open": "æɐaɶɑɒ",
    "front": "iyɪʏeøɛœæaɶ",
    "central": "ɨʉᵻɘɵəɚɜɝɞɐʌa",
    "back": "ɯuʊɤoʌɔɑɒ",
    "rounded": "yʉuʏʊøɵoœɞɔɶɒwɥ",
}
LETTERS = sorted(set("".join(TRAITS.values())))


def traits_of(symbol: str) -> list[bool]:
    """Which of `TRAITS` a symbol has. One with marks has its letter's, and one of another script has none."""
    letter = symbol[0] if symbol[0] in LETTERS else unicodedata.normalize("NFD", symbol)[0]
    return [letter in letters for letters in TRAITS.values()]
