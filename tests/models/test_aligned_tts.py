"""solver=tts/voice, on a little real speech."""

import csv
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from helpers import assert_same_weights, checkpoint, metrics

import audiotrain
from audiotrain.audio.pitch import track_pitch
from audiotrain.config.compose import compose_settings

SMALL = (
    "solver=tts/voice",
    "transformer_lm={dim:32,num_layers:1}",
    "conditioners.description.phones={dim:32,num_layers:1}",
    "dataset.batch_size=6",
    "dataset.segment_duration=0.8",
    "optim.steps=4",
    "schedule.cosine.warmup=2",
    "logging={every_steps:1,log_tensorboard:false}",
    "generate.every_steps=0",
    "trainer.accelerator=cpu",
)
SENTENCE = "Please enter the conference number"


@pytest.fixture
def train(cli, prompts):
    def run(*overrides, run="run", dset=prompts, code=0):
        return cli(*SMALL, f"dset={dset}", f"run_dir={run}", *overrides, code=code)

    return run


@pytest.fixture(scope="module")
def run(prompts, tmp_path_factory):
    """Long enough to speak with a pitch. Tests must not change it."""
    folder = tmp_path_factory.mktemp("aligned") / "run"
    longer = ["optim.steps=200", "optim.lr=2e-2", "generate.every_steps=200", "logging.log_tensorboard=true"]
    return audiotrain.train(dset=prompts, overrides=[*SMALL, *longer, f"run_dir={folder}"])


@pytest.fixture(scope="module")
def voice(run):
    return run.load()


def semitones(samples):
    track = track_pitch(samples, 32000, 320)
    return 12 * np.log2(track.hertz[track.voiced])


def table_with(prompts, change):
    with open(prompts, encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    with open("changed.csv", "w", encoding="utf-8", newline="") as file:
        table = csv.DictWriter(file, rows[0])
        table.writeheader()
        table.writerows(change(rows))
    return "changed.csv"


def test_it_learns_tokens_durations_and_pitch_and_writes_samples_beside_whole_clips(run):
    for name in ("train/ce", "train/duration", "train/pitch"):
        losses = [loss for _, loss in metrics(run, name)]
        assert np.mean(losses[-20:]) < 0.9 * np.mean(losses[:5]), name
    assert soundfile.info(run.path / "samples/step_000200/0000.wav").duration > 1
    assert all(soundfile.info(path).duration > 1 for path in run.path.glob("references/*_real.wav"))


def test_size_and_steps_follow_the_data_and_a_run_keeps_its_own(train, prompts):
    small, large = (compose_settings(["solver=tts/voice", f"datasource.minutes={n}"]) for n in (5, 600))
    assert small.total_steps < large.total_steps
    assert small.transformer_lm.dim < large.transformer_lm.dim
    train(dset=table_with(prompts, lambda rows: rows[:30]))
    minutes = audiotrain.Run("run").config["datasource"]["minutes"]
    assert 0.8 < minutes < 1.5
    train("optim.steps=5", "datasource.allow_change=true")
    assert audiotrain.Run("run").config["datasource"]["minutes"] == minutes


def test_a_run_resumes_exactly_without_a_cache_and_with_a_worker(train):
    more = ("cache.use=false", "augment.speeds=[0.9,1.1]", "dataset.num_workers=1")
    train(*more, run="whole")
    train(*more, "trainer.max_steps=2")
    printed = train(*more)
    assert "resuming from step 2" in printed
    assert_same_weights("whole", "run")


def test_two_ranks_equal_one(train):
    certain = ("transformer_lm.dropout=0", "conditioners.description.phones.dropout=0", "speech.input_noise=0")
    settings = (*certain, "dataset.batch_size=3", "classifier_free_guidance.training_dropout=0.3")
    train(*settings, run="one")
    train(*settings, "trainer.devices=2", "dataset.micro_batch_size=1", run="two")  # One micro-batch is empty.
    for name in ("train/ce", "train/duration", "train/pitch", "grad_norm", "valid/ce"):
        assert dict(metrics("two", name)) == pytest.approx(dict(metrics("one", name)), rel=1e-3), name


def test_a_long_clip_is_cropped_and_not_dropped_and_a_wrong_transcript_is_named(train, prompts, data):
    def change(rows):
        rows[5]["text"] = "Yellow jam shows huge joy."
        rows[6]["text"] = "?!"
        samples = np.concatenate([soundfile.read(row["file_name"])[0] for row in rows[10:28]])
        soundfile.write("long.wav", samples, 16000)
        text = " ".join(row["text"] for row in rows[10:28])
        return [*rows, {"file_name": "long.wav", "text": text, "speaker": "bo"}]

    audit = audiotrain.check(table_with(prompts, change), solver="tts/voice")
    assert max(clip.duration for clip in audit.clips) > 30
    with open(prompts, encoding="utf-8") as file:
        files = [row["file_name"] for row in csv.DictReader(file)]
    assert {files[5], files[6]} <= {problem.path for problem in audit.problems if problem.dropped}
    assert len(audit.clips) >= 37
    assert "Yellow jam shows huge joy." in str(audit)
    assert "correct its transcript" in train(dset="changed.csv")


def test_check_aligns_without_torch(prompts):
    script = "import sys, audiotrain; audiotrain.check(sys.argv[1], 'tts/voice'); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, prompts], check=True)


def test_letters_serve_a_language_without_phonemes(train):
    printed = train("speech.language=yo", "datasource.guess.language=false")
    assert "the voice reads letters" in printed
    assert audiotrain.load("run").generate("ab").any()


@pytest.mark.parametrize("rank", [0, 4])
def test_a_fine_tune_adds_a_speaker_and_sounds_and_its_export_speaks_alike(cli, prompts, run, rank):
    table = table_with(prompts, lambda rows: [row | {"speaker": "cy"} for row in rows[:12]])
    keep = [setting for setting in SMALL if not setting.startswith(("transformer_lm", "conditioners"))]
    Path("lexicon.txt").write_text("call = /pʲɔːl/", encoding="utf-8")
    printed = cli(
        *keep, f"dset={table}", "run_dir=tuned", f"init_from={run}", f"lora.rank={rank}", "speech.lexicon=lexicon.txt"
    )
    assert "grown: the label speaker, with cy" in printed
    assert "grown: the vocabulary, by 'pʲ'" in printed
    cli("export", "tuned", "export")
    tuned, exported = (audiotrain.load(name).generate_tokens(SENTENCE) for name in ("tuned", "export"))
    assert torch.equal(tuned, exported)
    assert "text-to-speech model" in Path("export/README.md").read_text()
    assert bool(rank) != any("prosody" in name for name in checkpoint("tuned")["state_dict"])


def test_a_residual_codec_works_too_but_cannot_shift_pitch(cli, train):
    train("codec=spectral", "codec.codebook_size=32")
    command = ("generate", "run", "--text", f"{SENTENCE}.", "--out", "a.wav")
    cli(*command)
    voice = audiotrain.load("run")
    assert len(voice.generate(SENTENCE, speed=2)) == pytest.approx(len(voice.generate(SENTENCE)) / 2, rel=0.05)
    assert "codec=vocoder" in cli(*command, "--pitch", "2", code=2)


@pytest.mark.parametrize("speed", [0.5, 2])
def test_speed_changes_the_length_and_keeps_the_pitch(voice, speed):
    usual, changed = voice.generate(SENTENCE), voice.generate(SENTENCE, speed=speed)
    assert len(changed) == pytest.approx(len(usual) / speed, rel=0.03)
    assert np.median(semitones(changed)) == pytest.approx(np.median(semitones(usual)), abs=1.5)


def test_pitch_shifts_by_semitones(cli, run):
    for name, pitch in (("usual.wav", "0"), ("low.wav", "-5")):
        cli("generate", run, "--text", SENTENCE, "--pitch", pitch, "--out", name)
    usual, low = (soundfile.read(name, dtype="float32")[0] for name in ("usual.wav", "low.wav"))
    assert len(low) == len(usual)
    assert np.median(semitones(low)) - np.median(semitones(usual)) == pytest.approx(-5, abs=0.7)


def test_a_comma_gives_a_pause_and_a_question_ends_higher(voice):
    told, asked, paused = voice.generate([f"{SENTENCE}.", f"{SENTENCE}?", SENTENCE.replace(" the", ", the")])
    assert len(paused) > len(told) + 0.12 * voice.sample_rate
    assert semitones(asked)[-12:].mean() > semitones(told)[-12:].mean() + 3


def test_a_heading_or_paragraph_ends_a_sentence_and_a_wrapped_line_does_not(voice):
    wrapped = f"{SENTENCE} and then {SENTENCE}\nagain"
    assert len(list(voice.stream(f"Title\r\n{wrapped}\n\nThe end"))) == 3


def test_a_misspelt_language_is_refused_and_too_little_audio_is_said(prompts):
    with pytest.raises(audiotrain.UserError, match="Did you mean English"):
        audiotrain.check(prompts, "tts/voice", {"speech.language": "Englsh"})
    assert "seldom make a clear voice" in str(audiotrain.check(prompts, "tts/voice", {"speech.base": False}))
    assert "seldom make a clear voice" not in str(audiotrain.check(prompts, "tts/voice"))


def test_a_stream_starts_with_its_first_sentence_and_has_the_tokens_of_the_whole(voice):
    text = f"Hello. {SENTENCE}, and then {', '.join([SENTENCE] * 12)}. Goodbye!"
    options = {"temperature": 0.5, "seed": 3, "speaker": "ana"}
    chunks = list(voice.stream(text, **options))
    assert len(chunks) == 4  # The long sentence is in two.
    assert chunks[0].tokens.shape == voice.generate_tokens("Hello.", **options).shape
    assert torch.equal(torch.cat([chunk.tokens for chunk in chunks], 1), voice.generate_tokens(text, **options))


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_smaller_weights_say_nearly_the_same(run, voice, precision):
    rounded = run.load(precision=precision).generate(SENTENCE)
    assert np.median(semitones(rounded)) == pytest.approx(np.median(semitones(voice.generate(SENTENCE))), abs=1)


@pytest.mark.parametrize(
    ("options", "words"),
    [({"pitch": 30}, "semitones"), ({"pich": 1}, "Did you mean pitch"), ({"prompt_audio": "a.wav"}, "fine-tune")],
)
def test_an_option_that_cannot_work_is_refused(voice, options, words):
    with pytest.raises(audiotrain.UserError, match=words):
        voice.generate(SENTENCE, **options)


def test_the_other_speech_solvers_point_to_it(cli, train_voice, run, prompts):
    assert "solver=tts/voice" in train_voice()
    assert "solver=tts/voice" in cli("generate", "run", "--text", "ab", "--pitch", "2", "--out", "a.wav", code=2)
    shutil.rmtree("run")
    assert "Use solver=tts/voice" in cli("solver=tts", f"dset={prompts}", f"init_from={run}", "run_dir=run", code=2)
