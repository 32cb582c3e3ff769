import json
import subprocess
import sys
from pathlib import Path

import pytest
import soundfile
from helpers import beeps

import audiotrain
from audiotrain.text.checks import inventory
from audiotrain.text.phonemes import phones_of_word

CHECK = ("check", "voice", "solver=tts/mini", "speech.phonemes=true")


@pytest.fixture(autouse=True)
def voice_folder():
    Path("voice").mkdir()
    for number, text in enumerate(["See the sea, Sue, so soon.", "She sees."]):
        soundfile.write(f"voice/{number}.wav", beeps("abcabcabcabc"[number:]), 8000)
        Path(f"voice/{number}.txt").write_text(text)


@pytest.mark.parametrize(
    ("language", "sounds", "foreign"),
    [("en", "θ ð ʒ ŋ ɔɪ tʃ dʒ ʊ h", "r x"), ("cs", "r̝ ɲ ɟ c x r̩ oʊ", "θ w"), ("fr", "ʁ ɲ ɑ̃ y ø", "θ ɹ")],
)
def test_a_languages_sounds_each_come_with_a_word_that_has_it(language, sounds, foreign):
    examples = inventory(language)
    assert set(sounds.split()) <= set(examples)
    assert not set(foreign.split()) & set(examples)
    assert all(phone in phones_of_word(word, language) for phone, word in examples.items())


def test_check_names_the_missing_and_the_rare_sounds(cli):
    printed = cli(*CHECK, "datasource.valid_fraction=0")
    missing, rare = printed.split("missing: ")[1].split("heard only a few times: ")
    assert "θ (three)" in missing
    assert "uː (two: 2)" in rare
    assert "s (six" not in printed


def test_the_lexicon_counts_and_json_has_the_sounds(cli):
    Path("words.txt").write_text("Sue = /θuː/", encoding="utf-8")
    found = json.loads(cli(*CHECK, "datasource.valid_fraction=0", "speech.lexicon=words.txt", "--json"))
    assert {"phone": "θ", "times": 1, "example": "three"} in found["rare_sounds"]


def test_letters_and_music_have_no_sounds_to_check():
    assert audiotrain.check("voice", "tts/mini").rare_sounds is None
    assert "Sounds" not in str(audiotrain.check("voice"))


@pytest.mark.slow
def test_checking_sounds_needs_no_torch():
    check = "audiotrain.check('voice', 'tts/mini', {'speech.phonemes': True})"
    script = f"import sys, audiotrain; print(bool({check}.rare_sounds), 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("True False\n")
