"""A new tts/voice starts from the base voice, and keeps nothing of it that belongs to a speaker."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
import torch
from helpers import ESPEAK_SPEECH, corpus_at, family_command, metrics

import audiotrain
from audiotrain.audio.pitch import track_pitch
from audiotrain.codec.source_filter import bandwidth_of
from audiotrain.config.compose import compose_settings
from audiotrain.config.settings import BASE_VOICE_SETTINGS, starts_from_base_voice
from audiotrain.labelling.alignments import align_corpus
from audiotrain.metrics.speech import EvaluationASR, error_rates
from audiotrain.text.transcripts import to_symbols
from audiotrain.training.base_voice import FOLDER

BRIEF = ["optim.steps=10", "dataset.batch_size=8", "generate.every_steps=0", "logging.log_tensorboard=false"]
SENTENCES = [
    "The children usually enjoy a walk by the river.",
    "My brother bought a yellow jacket last week.",
    "She measured the kitchen before lunch.",
]


def train(dset, run, *overrides):
    return audiotrain.train("tts/voice", dset, [*BRIEF, "trainer.accelerator=cpu", f"run_dir={run}", *overrides])


def write_table(rows):
    with open("table.csv", "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("file_name", "text"), *rows])
    return "table.csv"


def median_hertz(samples, rate):
    track = track_pitch(samples, rate, rate // 100)
    return np.median(track.hertz[track.voiced])


@pytest.fixture(scope="module")
def run(prompts, tmp_path_factory):
    return train(prompts, tmp_path_factory.mktemp("from_base") / "run")


def test_the_base_is_small_has_no_speakers_and_credits_its_teachers():
    assert sum(path.stat().st_size for path in FOLDER.iterdir()) <= 15e6
    assert not audiotrain.load(FOLDER).speakers
    card = (FOLDER / "README.md").read_text(encoding="utf-8")
    assert all(words in card for words in ("synthetic", "ljspeech", "john", "eSpeak"))


def test_the_settings_that_select_the_base_describe_its_weights():
    stored = json.loads((FOLDER / "config.json").read_text(encoding="utf-8"))
    sections = {"transformer_lm": stored["transformer"], "conditioners.description.phones": stored["text_encoder"]}
    for section, values in sections.items():
        expected = {key.removeprefix(f"{section}."): value for key, value in BASE_VOICE_SETTINGS.items()}
        assert {name: values[name] for name in expected if name in values}.items() <= expected.items()
        assert {"dim", "num_layers"} <= expected.keys()


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["datasource.minutes=1"], True),
        (["datasource.minutes=200"], True),
        (["datasource.minutes=600"], False),
        (["datasource.minutes=600", "speech.base=true"], True),
        (["speech.base=false"], False),
        (["speech.base=aligner"], False),
        (["transformer_lm.dim=256"], False),
        (["codec=spectral"], False),
    ],
)
def test_the_base_is_the_default_wherever_it_fits(overrides, expected):
    assert starts_from_base_voice(compose_settings(["solver=tts/voice", *overrides])) == expected


def test_a_model_that_the_base_does_not_fit_says_that_it_starts_from_scratch(cli):
    assert "from scratch, because the base voice fits only" in cli(*family_command("voice", None), "run_dir=run")


def test_too_little_audio_is_refused_with_the_amount_that_is_needed(cli):
    clip = corpus_at(ESPEAK_SPEECH).clips[0]
    soundfile.write("a.wav", clip.read(16000), 16000)
    table = write_table([("a.wav", clip.text)])
    assert "training needs at least 10 s" in cli("solver=tts/voice", f"dset={table}", "run_dir=run", code=2)
    assert not list(Path().glob("run/checkpoints/*"))


def test_ten_steps_give_a_clear_voice_with_the_speakers_own_name_pitch_and_bandwidth(run, prompts, cli):
    voice = run.load()
    assert sorted(voice.speakers) == ["ana", "bo"]
    sounds = voice.generate(SENTENCES)  # They have sounds that the recordings lack.
    heard = EvaluationASR("openai/whisper-base", "en", torch.device("cpu"))(sounds, voice.sample_rate)
    assert error_rates(SENTENCES, heard, "en")["wer"] < 0.2

    real = np.concatenate([clip.read(16000) for clip in corpus_at(prompts).clips])
    assert median_hertz(np.concatenate(sounds), voice.sample_rate) == pytest.approx(median_hertz(real, 16000), rel=0.15)
    assert float(voice.codec.top_hertz) < 8500
    cli("export", run, "voice")
    assert "base voice" in Path("voice/README.md").read_text(encoding="utf-8")


def test_the_base_is_far_ahead_of_a_start_from_scratch(run, prompts):
    scratch = train(prompts, "scratch", "speech.base=false")
    assert metrics(run, "valid/error")[-1][1] < 0.6 * metrics(scratch, "valid/error")[-1][1]


def test_a_voice_keeps_a_band_that_the_base_never_heard(prompts):
    rows = []
    for number, clip in enumerate(corpus_at(prompts).clips[:16]):
        samples = soxr.resample(clip.read(16000), 16000, 32000)
        mirrored = samples * (-1.0) ** np.arange(len(samples))  # The spectrum upside down, from 8 to 16 kHz.
        soundfile.write(f"{number}.wav", samples + 0.05 * mirrored, 32000)
        rows.append((f"{number}.wav", clip.text))
    sound = train(write_table(rows), "run", "datasource.clean=false").load().generate(SENTENCES[0])
    assert bandwidth_of([torch.from_numpy(sound)], 32000) > 15000

    def top_band_decibels(samples):
        power = np.abs(np.fft.rfft(samples)) ** 2
        return 10 * np.log10(power[len(power) * 3 // 4 :].sum() / power.sum())

    real = np.concatenate([soundfile.read(name)[0] for name, _ in rows])
    assert top_band_decibels(sound) == pytest.approx(top_band_decibels(real), abs=6)


def test_the_bases_aligner_finds_a_pause_in_a_single_clip(prompts):
    first, second = corpus_at(prompts).clips[:2]
    parts = [first.read(16000), np.random.default_rng(0).normal(0, 1e-4, 16000), second.read(16000)]
    soundfile.write("joined.wav", np.concatenate(parts), 16000)
    words = [clip.text.strip(".") for clip in (first, second)]
    clips = list(corpus_at(write_table([("joined.wav", " ".join(words))])).clips)
    [symbols] = to_symbols([clips[0].text], "en", phonemes=True)
    [alignment] = align_corpus(clips, [symbols], Path("cache"), from_base=True)
    longest = int(np.argmax(np.diff(alignment.edges)))
    start, end = alignment.edges[longest : longest + 2]
    assert first.duration - 0.4 < start < first.duration + 0.05
    assert first.duration + 0.95 < end < first.duration + 1.4
