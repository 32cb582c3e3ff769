"""A language is checked against the transcripts, and a voice never reads out the names of foreign letters."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import RELEASE, tone

import audiotrain
from audiotrain import UserError
from audiotrain.migrate import upgrade_description
from audiotrain.text.checks import second_language
from audiotrain.text.phones import phone_symbols
from audiotrain.text.transcripts import to_symbols

CZECH = [
    "Ráno jsme šli dlouhou cestou k řece.",
    "Zavři prosím dveře, venku je zima.",
    "Nikdo nevěděl, kde ten klíč leží.",
]
ENGLISH = [
    "We walked down to the old mill.",
    "Please shut the gate behind you.",
    "Nobody knew where the key was lying.",
]
GERMAN = ["Wir gingen langsam über die alte Brücke.", "Niemand wusste, wo er war.", "Es hat heute noch nicht geregnet."]
CROATIAN = [
    "Jutros smo dugo hodali prema rijeci.",
    "Molim te zatvori vrata, vani je hladno.",
    "Nitko nije znao gdje je.",
]
NAMES = ["Giovanni Rossi", "Zdeněk Dvořák", "Jiří Černý", "Lucie Nováková", "Petr Svoboda", "Tomáš Procházka"]
IPA = ["ðə dˈɔːɹ ɪz ʃˈʌt .", "wiː sˈɔː θɹˈiː bˈɜːdz , ænd lˈɛft ."]
PHONEMES = "speech.phonemes=true"


def corpus(texts, languages=()):
    """Transcripts in .txt files, or in a table if they have languages."""
    rows = ["file_name\ttext\tlanguage"]
    for number, text in enumerate(texts):
        path = tone(f"set/{number}.wav", seconds=2)
        if languages:
            rows.append(f"{path.name}\t{text}\t{languages[number % len(languages)]}")
        else:
            path.with_suffix(".txt").write_text(text, encoding="utf-8")
    if languages:
        Path("set/metadata.tsv").write_text("\n".join(rows), encoding="utf-8")
    return "set"


@pytest.mark.parametrize(
    ("texts", "column", "overrides", "message"),
    [
        (CZECH, (), [], "look like Czech, but no language is given, and the default is en.*speech.language=cs"),
        ([text.upper() for text in GERMAN], (), [], "look like German"),
        (ENGLISH, (), ["speech.language=de"], "look like English, but speech.language is de"),
        (ENGLISH, (), ["speech.language=ru"], "look like English"),
        (CZECH, ["fr"], [], "language column says fr"),
        (["Мы шли к реке."], (), [], "in Cyrillic script.*Set speech.language"),
        ([ENGLISH[0], ENGLISH[1], CZECH[0]], ["en", "en", "cs"], [PHONEMES], "the language column has cs beside en"),
    ],
)
def test_a_language_that_the_transcripts_contradict_is_refused(texts, column, overrides, message):
    with pytest.raises(UserError, match=message):
        audiotrain.check(corpus(texts, column), "tts/mini", overrides)


def test_a_mismatch_stops_check_training_and_fine_tuning(cli, train_voice):
    assert "speech.language=cs" in cli("check", corpus(CZECH), "solver=tts/voice", code=2)
    assert "speech.language=cs" in train_voice(dset="set", code=2)
    assert "speech.language=cs" in cli("solver=tts/mini", "dset=set", f"init_from={RELEASE}/voice_export", code=2)


@pytest.mark.parametrize(
    ("texts", "overrides"),
    [
        (CZECH, ["speech.language=cs"]),
        (ENGLISH, []),
        (["1 2 3", "40 51", "2026"], []),
        (NAMES, []),
        (["Ahoj.", "ciao bella"], []),
        (CROATIAN, ["speech.language=bs"]),
        (CROATIAN, ["speech.language=sr"]),
        (["Ua hele mākou i ke kahakai i kēia lā.", "He nani loa ka pua ma ka māla."], ["speech.language=haw"]),
        (["Биз дарёга бордик."], ["speech.language=uz"]),
        (CZECH, ["speech.language=en", "datasource.guess.language=false"]),
    ],
)
def test_transcripts_that_may_be_in_the_language_pass(texts, overrides):
    assert len(audiotrain.check(corpus(texts), "tts/mini", overrides).clips) == len(texts)


@pytest.mark.parametrize(
    ("language", "text", "advice"),
    [
        ("ja", "今日は雨です。", "Write such words in kana"),
        ("en", "They walked to 北京 and back again.", "the names of the letters"),
        ("ko", "大韓民國 만세", "the names of the letters"),
        ("he", "שָׁלוֹם עוֹלָם", "the names of the letters"),
        ("th", "วันนี้อากาศดี", "tones and vowels of Thai"),
        ("my", "မင်္ဂလာပါ", "tones and vowels of Burmese"),
    ],
)
@pytest.mark.slow
def test_what_espeak_cannot_read_is_refused_with_the_way_forward(language, text, advice):
    with pytest.raises(UserError, match=f"{advice}.*speech.phonemes=false"):
        audiotrain.check(corpus([text]), "tts/mini", [PHONEMES, f"speech.language={language}"])
    assert audiotrain.check("set", "tts/mini", [f"speech.language={language}"]).clips


@pytest.mark.parametrize(("language", "text"), [("ja", "今日はあめです。"), ("pa", "ਟੈਕਸਟ"), ("zh", "我有3本书。")])
def test_respelled_kanji_and_loanwords_are_readable(language, text):
    Path("words.txt").write_text("今日 = きょう", encoding="utf-8")
    overrides = [PHONEMES, f"speech.language={language}", "speech.lexicon=words.txt"]
    assert "eSpeak" not in "".join(audiotrain.check(corpus([text]), "tts/mini", overrides).notes)


@pytest.mark.parametrize(
    ("language", "words"),
    [("zh", "妈 麻 马 骂 吗"), ("yue", "詩 史 試 時 市 是"), ("vi", "ma má mà mả mã mạ"), ("pa", "ਘੋੜਾ ਕੋੜਾ")],
)
def test_words_that_differ_in_tone_differ_in_their_phones(language, words):
    phones = {tuple(phone_symbols(symbols)) for symbols in to_symbols(words.split(), language, True)}
    assert len(phones) == len(words.split())


def test_a_stored_mandarin_voice_gets_the_symbols_that_it_learnt():
    stored = {"language": "zh", "phonemes": True, "paces": {}, "longest": 9, "raw_phonemes": False}
    speaking = upgrade_description({"audiotrain_format": 2, "text_encoder": None, "speaking": stored})["speaking"]
    assert to_symbols(["妈骂"], "zh", True, rules=speaking["phoneme_rules"]) == ["mˈɑ5 mˈɑ5"]


def test_transcripts_in_ipa_are_used_as_they_are_and_named():
    assert to_symbols(IPA, "en", True) == to_symbols(["The door is shut.", "We saw three birds, and left."], "en", True)
    assert "the transcripts are IPA" in "".join(audiotrain.check(corpus(IPA), "tts/mini", [PHONEMES]).notes)
    assert "read only IPA" in "".join(audiotrain.check("set", "tts/mini").notes)


@pytest.fixture(scope="module")
def voice(small_voice):
    return audiotrain.load(small_voice)


@pytest.mark.parametrize("foreign", ["你好，世界", "こんにちは", "καλή μέρα", "Привет", "नमस्ते"])
def test_words_in_a_foreign_script_are_left_out_with_a_note_or_refused(voice, capfd, foreign):
    assert torch.equal(
        voice.generate_tokens(f"He said {foreign} and left."), voice.generate_tokens("He said and left.")
    )
    assert f"cannot read {foreign!r}, which is left out" in "".join(capfd.readouterr())
    with pytest.raises(UserError, match="language is en, so it cannot read"):
        voice.generate(f"{foreign} 3!")


def test_a_document_is_read_without_its_foreign_sentences(cli, small_voice):
    Path("a.txt").write_text("Hello.\n\n你好。\n\nHe said Привет twice.", encoding="utf-8")
    printed = cli("generate", small_voice, "--document", "a.txt", "--out", "a.wav")
    assert "你好" in printed
    assert "'Привет', which is left out" in printed


def test_greek_symbols_accents_and_lexicon_entries_are_spoken(voice, capfd):
    assert voice.symbols(["α and Nguyễn"]) == voice.symbols(["alpha and Nguyen"])
    voice.generate_tokens("Dvořák says Δt is 2πr, or 5 µm.")
    respelled = voice.generate_tokens("In 北京.", lexicon={"北京": "Beijing"})
    assert torch.equal(respelled, voice.generate_tokens("In Beijing."))
    assert "left out" not in "".join(capfd.readouterr())


def test_a_stored_voice_keeps_only_the_foreign_scripts_that_espeak_can_read(small_voice):
    voice = audiotrain.load(small_voice)
    voice.speaking = replace(voice.speaking, phoneme_rules=2)
    assert voice.generate("नमस्ते").any()  # It may be a Hindi voice that was trained with no language given.
    for text in ("你好", "こんにちは", "καλημέρα", "Привет"):
        with pytest.raises(UserError, match="cannot read"):
            voice.generate(text)


def test_a_rare_clip_that_espeak_cannot_read_is_left_out(prompts):
    lines = prompts.read_text(encoding="utf-8").splitlines()
    path = lines[1].split(",")[0]
    Path("table.csv").write_text("\n".join([lines[0], f"{path},Welcome to 北京.,ana", *lines[2:]]), encoding="utf-8")
    problems = audiotrain.check("table.csv", "tts/voice").problems
    assert any(one.path == path and one.dropped and "cannot read '北京'" in one.detail for one in problems)


def test_a_japanese_voice_refuses_kanji(small_voice):
    voice = audiotrain.load(small_voice)
    voice.speaking = replace(voice.speaking, language="ja")
    assert voice.generate("あめ").any()
    with pytest.raises(UserError, match="in kana"):
        voice.generate("雨です")


def test_full_width_letters_are_read_as_letters():
    assert audiotrain.spell_out("Ｈｅｌｌｏ.", "en") == "hello."


def test_many_transcripts_in_a_second_language_stop_the_default_one(data):
    english, czech = (
        [clip.text for clip in audiotrain.check(data / name).clips if 30 < len(clip.text) < 60]
        for name in ("asterisk-en", "fillets-cs")
    )
    assert second_language(english, "en") is second_language(czech, "cs") is None
    corpus(english[:16] + czech[:12])
    with pytest.raises(UserError, match="Many transcripts look like Czech"):
        audiotrain.check("set", "tts/mini")
    assert len(audiotrain.check("set", "tts/mini", {"speech.language": "en"}).clips) == 28
