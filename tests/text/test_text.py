import unicodedata

import numpy as np
import pytest

from audiotrain.text.captions import CaptionDropout, caption, states_key_or_tempo
from audiotrain.text.tokenizers import WordTokenizer

TAGS = {"genre": "folk", "instrument": "flute", "key": "A", "bpm": "120", "moods": "calm, warm", "title": "x"}


def test_tags_merge_into_the_caption_without_repeating_it():
    assert caption("A Flute tune.", TAGS) == "A Flute tune, folk, A, 120 bpm, calm, warm"
    assert caption("", TAGS) == "folk, flute, A, 120 bpm, calm, warm"
    assert caption("Only this.", {}) == "Only this."


def test_caption_dropout_varies_a_caption_but_never_empties_it():
    rng = np.random.default_rng(0)
    dropout = CaptionDropout(0.5, 0.5, 0.9, 0.9)
    drawn = {dropout(description, TAGS, rng) for description in ("", "A tune") for _ in range(200)}
    assert "" not in drawn
    assert len(drawn) > 10


@pytest.mark.parametrize("text", ["“naïve” it’s", "Příliš žluťoučký", "नमस्ते दुनिया", "你好，世界", "e̮ 🎹"])
def test_nothing_vanishes_and_equal_text_gives_equal_tokens(text):
    for tokenizer in (WordTokenizer([]), WordTokenizer.fit([text], 100)):
        assert tokenizer.encode(unicodedata.normalize("NFD", text)) == tokenizer.encode(text)
    assert bytes(WordTokenizer([]).encode(text)).decode().strip() == text.lower()


@pytest.mark.parametrize("text", ["jazz at 120bpm", "in D major", "F# minor riff", "slow tempo", "waltz in Bb", "in C"])
def test_a_stated_key_or_tempo_is_recognised(text):
    assert states_key_or_tempo(text, {})


@pytest.mark.parametrize("text", ["calm piano in a hall", "keyboard solo", "in Canada", ""])
def test_other_captions_state_no_key_or_tempo(text):
    assert not states_key_or_tempo(text, {"genre": "folk"})


@pytest.mark.parametrize("text", ["A minor detail", "Am I dreaming", "A major hit", "I Am, I said"])
def test_ordinary_words_are_not_keys(text):
    assert not states_key_or_tempo(text, {})


@pytest.mark.parametrize(
    "text", ["A minor", "waltz in A major for two", "a waltz in Am", "A minor blues", "F# minor mood"]
)
def test_a_key_is_told_from_ordinary_words_by_what_stands_round_it(text):
    assert states_key_or_tempo(text, {})
