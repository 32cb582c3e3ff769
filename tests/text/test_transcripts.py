import pickle
import sys
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from audiotrain.metrics.speech import error_rates
from audiotrain.migrate import upgrade_description
from audiotrain.text import phonemes
from audiotrain.text.tokenizers import BYTES, CharacterTokenizer
from audiotrain.text.transcripts import split_text, to_symbols
from audiotrain.utils.errors import UserError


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


@pytest.mark.parametrize(
    ("language", "text", "symbols"),
    [
        ("en", "Well, no; yes: really?! Fine.", "wˈɛl, nˈoʊ; jˈɛs: ɹˈiəli?! fˈaɪn."),
        ("en", "Yes—no – yes - no -- yes… no", "jˈɛs — nˈoʊ — jˈɛs — nˈoʊ — jˈɛs... nˈoʊ"),
        ("en", "... at 7 a.m. today", "... æt sˈɛvən ˈeɪ ˈɛm tədˈeɪ"),
        ("cs", "Ahoj, jak se máš? Dobře – díky… „Ano“!", 'ˈahoj, jˈak se mˈaːʃ? dˈobr̝e — ɟˈiːki... "ˈano"!'),
    ],
)
def test_phonemes_keep_stress_and_punctuation_in_place(language, text, symbols):
    assert to_symbols([text], language, True) == [symbols]


@pytest.mark.parametrize(
    ("language", "text", "marks"),
    [
        ("en", "Say привет, नमस्ते and 안녕.", ",."),
        ("cs", "Řekl привет, नमस्ते a 안녕?", ",?"),
        ("fr", "Le football, le weekend !", ",!"),
        ("zh", "你好，世界。是hello吗？", ",.?"),
        ("hi", "बड़ा hello।", "."),
        ("el", "Τι κάνεις; Καλά.", "?."),
    ],
)
def test_the_only_marks_in_phonemes_are_the_texts_own_and_never_a_language_flag(language, text, marks):
    [symbols] = to_symbols([text], language, True)
    assert "".join(symbol for symbol in symbols if unicodedata.category(symbol).startswith("P")) == marks


def test_a_voice_of_the_first_release_still_gets_the_symbols_that_it_learnt():
    stored = {"language": "fr", "phonemes": True, "paces": {}, "longest": 9}
    speaking = upgrade_description({"audiotrain_format": 1, "text_encoder": None, "speaking": stored})["speaking"]
    assert to_symbols(["le chat"], "fr", True, rules=speaking["phoneme_rules"]) == ["lə- ʃˈa"]
    assert to_symbols(["le chat"], "fr", True) == ["lə ʃˈa"]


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


@pytest.mark.parametrize(
    ("text", "heard"),
    [
        ("It leaves at 7:45PM.", "It leaves at 7.45 p.m."),
        ("Due on 2026-03-05.", "Due on March 5th, 2026."),
        ("It cost $4M.", "It cost 4 million dollars."),
        ("It is 21 degrees Celsius in the U.S.", "It is 21°C in the US."),
        ("Call 555-010-4477.", "Call 5550104477."),
        ("Wait thirty milliseconds.", "Wait 30ms."),
        ("In the '60s", "In the 60s"),
        ("See example dot com.", "See example.com."),
    ],
)
def test_two_ways_to_write_the_same_words_are_no_error_either_way_round(text, heard):
    assert error_rates([text], [heard], "en")["wer"] == 0
    assert error_rates([heard], [text], "en")["wer"] == 0
