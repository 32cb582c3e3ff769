"""solver=tts, on a made-up language of beeps."""

import itertools
import json
import shutil
from pathlib import Path

import jiwer
import numpy as np
import pytest
import soundfile
import torch
from helpers import RELEASE, assert_same_weights, beeps, metrics, read_beeps
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import audiotrain
from audiotrain.models.pace import Pace

STORED = RELEASE / "voice_export"  # A model of the same beeps, which has learnt little.


@pytest.fixture(scope="module")
def voice(voice_run):
    return audiotrain.load(voice_run)


@pytest.mark.slow
def test_a_voice_says_texts_that_it_never_saw(voice, recordings):
    texts = ["".join("abc"[n % 3] for n in np.cumsum(steps)) for steps in itertools.product((1, 2), repeat=6)]
    unseen = [text for text in texts if f",{text}," not in (recordings / "metadata.csv").read_text()]
    heard = [read_beeps(clip, 32000) for clip in voice.generate(unseen, speaker="quick", seed=0)]
    assert jiwer.cer(unseen, heard) < 0.5 * jiwer.cer(unseen, heard[::-1])


def test_speaker_speed_and_a_prompt_recording_set_the_pace(cli, train_voice):
    train_voice("speech.end_token=false")  # Speech then lasts exactly as long as planned.

    def seconds(*options):
        cli("generate", "run", "--text", "abcab", "--out", "a.wav", *options)
        return pytest.approx(soundfile.info("a.wav").duration, abs=0.03)

    assert seconds("--speaker", "quick") == 0.5
    assert seconds("--speaker", "slow") == 0.8
    assert seconds("--speaker", "slow", "--speed", 2) == 0.4
    soundfile.write("prompt.wav", beeps("ab", seconds=0.2), 8000)
    assert seconds("--prompt-audio", "prompt.wav", "--prompt-text", "ab") == 1  # And the recording is left out.


@pytest.mark.slow
def test_two_thousand_characters_are_spoken_whole_in_one_voice(voice):
    pieces = [chunk.tokens for chunk in voice.stream("abcab. " * 286, speaker="slow", seed=0)]
    assert len(pieces) == 286
    assert np.median([piece.shape[1] for piece in pieces]) > 5 * 0.13 * 50  # The quick speaker takes 0.1 s a letter.


@pytest.mark.slow
def test_duration_caps_a_long_text_with_its_pauses(voice, capfd):
    assert 2.8 <= len(voice.generate("abcab. " * 12, speaker="slow", duration=3, seed=0)) / 32000 <= 3
    assert capfd.readouterr().err.count("its end is cut off") == 1


def test_the_model_hears_a_prompt_recording_before_it_speaks():
    voice = audiotrain.load(STORED)
    soundfile.write("prompt.wav", beeps("ab", rate=voice.sample_rate), voice.sample_rate, "FLOAT")
    inputs = []
    with voice.lm.embedding.register_forward_pre_hook(lambda _, given: inputs.append(given[0])):
        voice.generate("cab", prompt_audio="prompt.wav", prompt_text="ab")
    assert torch.equal(inputs[0][0, 0, 1:], voice.to_tokens(beeps("ab", rate=voice.sample_rate))[0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--text", "ab", "--speaker", "slwo"], "It knows: quick, slow"),
        ([], "nothing to say"),
        (["--text", " ?! "], "nothing to say"),
        (["--text", "ab", "--speed", "0"], "speed"),
        (["--text", "ab", "--prompt-text", "ab"], "--prompt-audio"),
        (["--text", "ab", "--prompt-text", "ab", "--prompt-audio", "nowhere.wav"], "nowhere.wav"),
    ],
)
def test_a_request_that_cannot_be_spoken_is_explained(cli, arguments, message):
    assert message in cli("generate", STORED, "--out", "a.wav", *arguments, code=2)


@pytest.mark.slow
def test_new_symbols_and_reaching_a_length_cap_are_reported(cli, voice_run, capfd):
    printed = cli("generate", voice_run, "--text", "abcř", "--duration", 0.1, "--out", "a.wav")
    assert "never saw these symbols" in printed
    assert "its end is cut off" in printed
    endless = audiotrain.load(voice_run)
    endless.lm.transformer.norm.weight.data.zero_()
    endless.lm.transformer.norm.bias.data = -endless.lm.heads.weight.data[endless.lm.padding_token]
    endless.generate("ab", temperature=0)
    assert "reached its length cap" in capfd.readouterr().err


@pytest.mark.slow
def test_tensorboard_has_both_sounds_their_spectrograms_and_the_attention(voice_run):
    tags = EventAccumulator(str(voice_run / "tensorboard")).Reload().Tags()
    assert {"real/0", "generated/0"} <= set(tags["audio"])
    assert {"spectrogram_real_and_generated/0", "attention/0"} <= set(tags["images"])


@pytest.mark.slow
def test_a_clip_past_the_maximum_is_reported_and_never_cut(train_voice):
    printed = train_voice("dataset.segment_duration=1")
    assert "too long: 20 dropped" in printed
    assert "over the limit of 1 s" in printed


@pytest.mark.slow
def test_ctc_on_two_ranks_equals_one(train_voice, recordings):
    settings = ("speech.ctc_weight=0.5", "dataset.batch_size=3", "optim.optimizer=adamw", "optim.lr=1e-3")
    train_voice(*settings, run="one")
    train_voice(*settings, "trainer.devices=2", "dataset.micro_batch_size=1", run="two")
    for name in ("train/ctc", "train/ce", "grad_norm"):
        assert dict(metrics("two", name)) == pytest.approx(dict(metrics("one", name)), rel=1e-4)
    assert len(metrics("two", "train/ctc")) == 4


@pytest.mark.parametrize("more", ["speech.phonemes=true", "cache.use=false"])
@pytest.mark.slow
def test_speech_resumes_exactly_with_workers_that_are_spawned(train_voice, more):
    train_voice(more, run="whole")
    train_voice(more, "trainer.max_steps=2")
    torch.multiprocessing.set_start_method("spawn", force=True)  # As on macOS and Windows: all must pickle.
    try:
        train_voice(more, "dataset.num_workers=1")
    finally:
        torch.multiprocessing.set_start_method(None, force=True)
    assert_same_weights("whole", "run")


def test_evaluate_tells_the_codec_from_the_model_on_real_speech(cli, train_voice, data):
    Path("prompts").mkdir()
    rows = [row for row in (data / "asterisk-en/metadata.csv").read_text().splitlines() if "/conf-" in row][:24]
    for row in rows:
        shutil.copy(data / "asterisk-en" / row.split(",")[0], "prompts")
    Path("prompts/metadata.csv").write_text("\n".join(["file_name,text,speaker,language", *rows]))
    codec = ("codec.mels=96", "codec.dimensions=64", "codec.codebook_size=256")
    train_voice(*codec, "dataset.segment_duration=6", dset="prompts")
    arguments = ("evaluate", "run", "--dset", "prompts", "--asr", "openai/whisper-tiny", "--limit", 3)
    found = json.loads(cli(*arguments, "--json"))
    assert found["real"]["wer"] < 0.3
    assert found["codec"]["cer"] < 0.3
    assert found["model"]["wer"] > 0.7
    assert len(found["transcripts"]) == found["clips"] == 3


@pytest.mark.slow
def test_streamed_speech_is_the_whole_call_piece_by_piece(voice):
    chunks = list(voice.stream("abcab. " * 3, seed=2))
    assert len(chunks) == 3
    assert np.array_equal(np.concatenate([chunk.samples for chunk in chunks]), voice.generate("abcab. " * 3, seed=2))


def test_the_planned_length_knows_that_some_symbols_take_longer():
    rng = np.random.default_rng(0)
    texts = ["".join(rng.choice(list("ab"), rng.integers(2, 12))) for _ in range(500)]
    pace = Pace.fit(texts, np.array([0.2 + 0.05 * text.count("a") + 0.15 * text.count("b") for text in texts]))
    assert [pace.seconds(text) for text in ("aaaaaa", "bbbbbb", "??????")] == pytest.approx([0.5, 1.1, 0.8], abs=0.04)


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_resumed_run_takes_up_an_edited_lexicon(train_voice):
    Path("words.txt").write_text("Nguyen = abc")
    train_voice("speech.lexicon=words.txt", "trainer.max_steps=2")
    Path("words.txt").write_text("Nguyen = cab")
    assert "lexicon: Nguyen" in train_voice("speech.lexicon=words.txt")
    assert audiotrain.load("run", checkpoint="last").symbols(["Nguyen"]) == ["cab"]


def test_a_missing_lexicon_is_named(train_voice):
    assert "nowhere.txt is not a file" in train_voice("speech.lexicon=nowhere.txt", code=2)
