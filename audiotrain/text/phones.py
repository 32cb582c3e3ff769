"""Phones for the aligned voice: parsing phoneme strings, tokenizing phones, and their articulatory features."""

import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

GAP = " "  # A word boundary, where the speaker may or may not pause.
COMMA = ","
STOP = "."
QUESTION = "?"
PAUSES = (GAP, COMMA, STOP, QUESTION)  # From the weakest to the strongest.
PAUSE_MARKS = {GAP: "-/_", COMMA: ",;:—–()，；：、،؛", STOP: ".!…。！।", QUESTION: "?？؟"}
PAUSE_OF_MARK = {mark: pause for pause, marks in PAUSE_MARKS.items() for mark in marks}
STRESS_MARKS = {"ˌ": 1, "ˈ": 2}
LENGTH_MARKS = "ːˑ"
MODIFIER = re.compile("[\u0300-\u036fʰʲʷˠˤ]")  # Combines with the letter before it into another phone.

# The number of values of each feature of a phone. Larger counts are clamped to the last value.
FEATURE_SIZES = {
    "stress": 3,
    "length": 2,
    "place_in_word": 4,
    "word_stress": 3,
    "words_before": 3,
    "words_after": 4,
    "ending": len(PAUSES),
}
COMBINATIONS = math.prod(FEATURE_SIZES.values())
UNKNOWN_ROW = 0


@dataclass(frozen=True)
class Phone:
    """A phoneme, a letter or a pause."""

    symbol: str
    stress: int = 0  # 1 is secondary, and 2 primary.
    is_long: bool = False

    @property
    def is_pause(self) -> bool:
        return self.symbol in PAUSES


def phones_of(symbols: str) -> list[Phone]:
    """Parse phonemes or letters. The result starts and ends with a pause, and has one pause between any two words."""
    phones = [Phone(STOP)]
    stress = 0
    for symbol in symbols + STOP:
        pause = GAP if symbol.isspace() else PAUSE_OF_MARK.get(symbol)
        if pause:
            if not phones[-1].is_pause:
                phones.append(Phone(pause))
            elif len(phones) > 1 and PAUSES.index(pause) > PAUSES.index(phones[-1].symbol):
                phones[-1] = Phone(pause)
        elif symbol in STRESS_MARKS:
            stress = STRESS_MARKS[symbol]
        elif symbol in LENGTH_MARKS:
            phones[-1] = replace(phones[-1], is_long=not phones[-1].is_pause)
        elif MODIFIER.match(symbol):
            if not phones[-1].is_pause:
                phones[-1] = replace(phones[-1], symbol=phones[-1].symbol + symbol)
        elif unicodedata.category(symbol)[0] in "LMN":  # Letters, vowel marks, and the digits of eSpeak's tones.
            phones.append(Phone(symbol, stress))
            stress = 0
    return phones


def phone_symbols(symbols: str) -> list[str]:
    """The symbols of a text's phones, without the pauses."""
    return [phone.symbol for phone in phones_of(symbols) if not phone.is_pause]


class PhoneTokenizer:
    """Gives each phone except `GAP` one id, which packs its embedding row and the features in `FEATURE_SIZES`."""

    def __init__(self, symbols: Sequence[str], spare: Sequence[str] = ()) -> None:
        """`symbols` occur in the training data. `spare` symbols get embedding rows even if they do not."""
        self.symbols = list(symbols)
        self.spare = list(spare)
        self.by_row = list(dict.fromkeys([*PAUSES, *spare, *symbols]))
        self._rows = {symbol: row for row, symbol in enumerate(self.by_row)}

    def __len__(self) -> int:
        """The number of embedding rows. `GAP` is never encoded, so its row serves for unknown symbols."""
        return len(self._rows)

    def row(self, symbol: str) -> int:
        """A symbol's embedding row. An unknown letter falls back to its base letter: č to c."""
        base_letter = unicodedata.normalize("NFD", symbol)[0]
        return self._rows.get(symbol, self._rows.get(base_letter, UNKNOWN_ROW))

    def encode(self, text: str) -> list[int]:
        return self.encode_phones(phones_of(text)) if text else []

    def encode_phones(self, phones: Sequence[Phone]) -> list[int]:
        ids = []
        words: list[list[Phone]] = [[]]
        for phone in phones:
            if phone.symbol == GAP:
                words.append([])
            elif phone.is_pause:
                ids += [*self._encode_phrase(words, phone.symbol), self._id(phone)]
                words = [[]]
            else:
                words[-1].append(phone)
        return ids

    def unseen(self, text: str) -> list[str]:
        return [symbol for symbol in dict.fromkeys(phone_symbols(text)) if symbol not in self.symbols]

    def _encode_phrase(self, words: list[list[Phone]], ending: str) -> Iterator[int]:
        for number, word in enumerate(words):
            shared = {
                "word_stress": max((phone.stress for phone in word), default=0),
                "words_before": number,
                "words_after": len(words) - 1 - number,
                "ending": PAUSES.index(ending),
            }
            for place, phone in enumerate(word):
                place_in_word = (place == 0) + 2 * (place == len(word) - 1)
                yield self._id(phone, place_in_word=place_in_word, **shared)

    def _id(self, phone: Phone, **features: int) -> int:
        features |= {"stress": phone.stress, "length": int(phone.is_long)}
        packed = self.row(phone.symbol)
        for name, size in FEATURE_SIZES.items():
            packed = packed * size + min(features.get(name, 0), size - 1)
        return packed


# Articulatory features, and the IPA letters that have each. They let rare phones learn from similar phones.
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
    # Vowels. A vowel between two heights or positions has both features.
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
    """A flag for each of `TRAITS`. Diacritics are ignored, and a symbol that is not IPA has no trait."""
    letter = symbol[0] if symbol[0] in LETTERS else unicodedata.normalize("NFD", symbol)[0]
    return [letter in letters for letters in TRAITS.values()]


def nearest_symbol(symbol: str, known: Sequence[str]) -> str:
    """The symbol itself if it is known, or else its letter without diacritics, or else the most similar sound."""
    traits = traits_of(symbol)

    def distance(other: str) -> tuple[bool, bool, int, int]:
        differences = sum(ours != theirs for ours, theirs in zip(traits, traits_of(other), strict=True))
        return other != symbol, other != symbol[0], differences, len(other)

    return min(known, key=distance)
