import pickle
import sys
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from audiotrain.errors import UserError
from audiotrain.metrics.intelligibility import error_rates
from audiotrain.text import phonemes
from audiotrain.text.spelling import spell_out
from audiotrain.text.tokenizers import BYTES, CharacterTokenizer
from audiotrain.text.transcripts import split_text, to_symbols


@pytest.mark.parametrize(
    ("language", "written", "said"),
    [
        ("en", "Dr. Lee paid $3.50 on the 2nd.", "doctor lee paid three dollars fifty cents on the second."),
        ("en", "In 1440, 1,200 men", "in fourteen forty, one thousand two hundred men"),
        ("en", "3.14 is -2% at 9:05", "three point one four is minus two percent at nine oh five"),
        ("en", "Dial 007, room 4B", "dial zero zero seven, room four b"),
        ("en", "£1.01, £2.50 or $4 million", "one pound one penny, two pounds fifty pence or four million dollars"),
        ("cs", "Mám 3 ryby", "mám tři ryby"),
        ("de", "21 Tage", "einundzwanzig tage"),
        ("hi", "नमस्ते दुनिया", "नमस्ते दुनिया"),
    ],
)
def test_numbers_and_abbreviations_are_spelled_out(language, written, said):
    assert spell_out(written, language) == said


@given(st.text(st.characters(exclude_categories=["Cs"]), max_size=30))
def test_no_symbol_is_dropped_and_equal_text_gives_equal_tokens(text):
    tokenizer = CharacterTokenizer(["a", "č", "歌"])
    ids = tokenizer.encode(text)
    spelled = b"".join(bytes([n]) if n < BYTES else tokenizer.symbols[n - BYTES].encode() for n in ids)
    assert spelled.decode() == unicodedata.normalize("NFC", text)
    assert pickle.loads(pickle.dumps(tokenizer)).encode(unicodedata.normalize("NFD", text)) == ids


@given(st.text("ab .,!。歌", min_size=1, max_size=300), st.integers(8, 60))
def test_splitting_keeps_every_symbol_in_order(text, max_symbols):
    assert "".join(split_text(text, max_symbols)).replace(" ", "") == text.replace(" ", "")


def test_long_text_is_split_at_sentences_before_clauses_or_words():
    pieces = split_text("one two, three. four five six! seven, eight nine ten eleven twelve.", 20)
    assert pieces[:3] == ["one two, three.", "four five six!", "seven,"]
    assert max(map(len, pieces)) <= 20


def test_phonemes_are_made_once_into_the_cache(tmp_path, monkeypatch):
    texts = ["Hello, 2 worlds!", "...", "Hello, 2 worlds!"]
    symbols = to_symbols(texts, "en", True, tmp_path)
    assert symbols == ["həlˈoʊ, tˈuː wˈɜːldz!", "...", "həlˈoʊ, tˈuː wˈɜːldz!"]
    monkeypatch.setattr(phonemes._backend("en"), "phonemize", None)
    assert to_symbols(texts, "en", True, tmp_path) == symbols


def test_phonemes_name_their_packages_and_known_languages(monkeypatch):
    with pytest.raises(UserError, match="no language klingon"):
        phonemes.phonemize(["a"], "klingon")
    monkeypatch.setitem(sys.modules, "espeakng_loader", None)
    with pytest.raises(UserError, match="pip install phonemizer espeakng-loader"):
        phonemes.phonemize(["a"], "sv")


def test_error_rates_count_words_and_not_how_whisper_writes_them():
    texts = ["one two three four", "It's 20 past."]
    assert error_rates(texts, ["1,234.", "its twenty past"], "en") == {"wer": 0, "cer": 0}
    assert error_rates(texts, ["1-2-9-4", ""], "en")["wer"] == pytest.approx(4 / 7)
