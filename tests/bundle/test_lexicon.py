from pathlib import Path

import torch

import audiotrain


def test_a_lexicon_is_trained_with_exported_overridden_and_inherited(cli, train_voice, recordings):
    written = (recordings / "metadata.csv").read_text().splitlines()[1].split(",")[1]
    Path("my words.txt").write_text(f"{written} = xyz\nNguyen = abc\nLee = cab")
    assert "with a lexicon of 3 words" in train_voice("speech.lexicon=my words.txt")
    cli("export", "run", "export")
    Path("my words.txt").unlink()

    voice = audiotrain.load("export")
    assert "x" in voice.tokenizer.symbols
    assert torch.equal(voice.generate_tokens("Nguyen", seed=1), voice.generate_tokens("abc", seed=1))
    overridden = voice.generate_tokens("Nguyen Lee", lexicon={"nguyen": "ba"}, seed=1)
    assert torch.equal(overridden, voice.generate_tokens("ba cab", seed=1))
    assert voice.symbols(["Nguyen"]) == ["abc"]

    Path("more.csv").write_text("Lee,bca\nKim,ac")
    cli("generate", "export", "--text", "Kim", "--lexicon", "more.csv", "--seed", 1, "--out", "a.wav")
    cli("generate", "export", "--text", "ac", "--seed", 1, "--out", "b.wav")
    assert Path("a.wav").read_bytes() == Path("b.wav").read_bytes()

    train_voice("init_from=export", "speech.lexicon=more.csv", run="tuned")
    assert audiotrain.load("tuned").symbols(["Nguyen Lee Kim"]) == ["abc bca ac"]


def test_a_resumed_run_takes_up_an_edited_lexicon(train_voice):
    Path("words.txt").write_text("Nguyen = abc")
    train_voice("speech.lexicon=words.txt", "trainer.max_steps=2")
    Path("words.txt").write_text("Nguyen = cab")
    assert "lexicon: Nguyen" in train_voice("speech.lexicon=words.txt")
    assert audiotrain.load("run", checkpoint="last").symbols(["Nguyen"]) == ["cab"]


def test_a_missing_lexicon_is_named(train_voice):
    assert "nowhere.txt is not a file" in train_voice("speech.lexicon=nowhere.txt", code=2)
