from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from helpers import save_dac, small, train_command

import audiotrain
from audiotrain import audio
from audiotrain.commands.main import main
from audiotrain.corpus import demo
from audiotrain.nn.conditioners import Prompt

GAINS = {"left": [1, 0.1], "right": [0.1, 1]}


def decibels_to_the_left(sound):
    left, right = 10 * np.log10(np.square(sound).mean(-1).T)
    return left - right


@pytest.fixture(scope="module")
def panned(tmp_path_factory):
    """Tunes on the side that their captions name, and one mono file."""
    folder = tmp_path_factory.mktemp("panned")
    for number in range(12):
        tune = demo.tune("flute", "D", 120, np.random.default_rng(number // 2))[: 2 * demo.RATE]
        side = list(GAINS)[number % 2]
        audio.write(folder / f"{number}.wav", np.outer(GAINS[side], tune), demo.RATE)
        (folder / f"{number}.txt").write_text(side)
    audio.write(folder / "mono.flac", tune, demo.RATE)
    (folder / "mono.txt").write_text("middle")
    return folder


@pytest.fixture(scope="module")
def stereo_run(panned, tmp_path_factory, shared_cache):
    run = tmp_path_factory.mktemp("stereo") / "run"
    settings = ("channels=2", "optim.steps=150", "generate.every_steps=150", "logging.log_tensorboard=true")
    assert (
        main(train_command(panned, run, *settings, "datasource.valid_fraction=0.1", "conditioners.beat.use=false")) == 0
    )
    return run


@pytest.mark.slow
def test_it_plays_on_the_side_that_its_caption_asks_for(stereo_run):
    model = audiotrain.load(stereo_run)
    sounds = model.generate(["left"] * 8 + ["right"] * 8, seed=0)
    assert sounds.shape == (16, 2, 32000)
    assert list(np.sign(decibels_to_the_left(sounds))) == [1] * 8 + [-1] * 8


@pytest.mark.slow
def test_its_files_samples_and_report_are_stereo(cli, stereo_run):
    for name in ("a.wav", "a.mp3"):
        cli("generate", stereo_run, "--text", "right", "--duration", 2.5, "--seed", 0, "--out", name)
        assert decibels_to_the_left(audio.read(name, 32000, channels=2)) < -6
    assert soundfile.info("a.wav").frames == 80000
    assert {soundfile.info(path).channels for path in stereo_run.rglob("*.wav")} == {2}
    cli("report", stereo_run, "--out", "report.html")
    assert "audio/mpeg" in Path("report.html").read_text()


@pytest.mark.slow
def test_its_stream_is_the_sound_that_it_generates(stereo_run):
    model = audiotrain.load(stereo_run)
    chunks = list(model.stream("left", duration=2.5, seed=3))
    assert torch.equal(
        torch.cat([chunk.tokens for chunk in chunks], 1), model.generate_tokens("left", duration=2.5, seed=3)
    )
    sound = np.concatenate([chunk.samples for chunk in chunks], 1)
    assert sound.shape == (2, 80000)
    assert decibels_to_the_left(sound) > 6


@pytest.mark.slow
def test_it_carries_on_from_a_recording_on_that_recordings_side(stereo_run, panned):
    model = audiotrain.load(stereo_run)
    assert decibels_to_the_left(model.generate(prompt_audio=panned / "0.wav", duration=0.4, seed=0)) > 6
    assert decibels_to_the_left(model.generate(prompt_audio=panned / "1.wav", duration=0.4, seed=0)) < -6


@pytest.mark.slow
def test_it_is_evaluated_on_both_channels(stereo_run):
    scores = audiotrain.evaluate(stereo_run, scorer="none", limit=2)
    assert len(scores["model"]["perplexity"]) == 8
    assert "copied" in scores["model"]


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["true", "false"])
def test_a_mono_file_is_the_same_in_both_channels_of_a_batch(panned, cache):
    job = audiotrain.build(
        **small(panned, channels=2, cache__use=cache, cache__variants=3, datasource__valid_fraction=0)
    )
    batches = job.datamodule.batches
    seen = set()
    for step in range(25):
        for segment in batches.segments(step):
            batch = batches.source.batch([segment], [Prompt()], 1)
            tokens = job.solver.transfer_batch_to_device(batch, torch.device("cpu"), 0).tokens[0]
            seen.add((segment.audio.clip.text, torch.equal(tokens[::2], tokens[1::2])))
    assert seen == {("left", False), ("right", False), ("middle", True)}


@pytest.mark.slow
@pytest.mark.parametrize("codec", ["encodec_32khz", "dac_44khz", "vocoder"])
def test_any_codec_trains_in_stereo(cli, panned, encodec_folder, codec):
    weights = {"encodec_32khz": encodec_folder, "dac_44khz": save_dac("dac")}
    command = [setting for setting in train_command(panned, "run") if not setting.startswith("codec.")]
    command += [f"compression_model_checkpoint={weights[codec]}"] if codec in weights else []
    cli(*command, f"codec={codec}", "channels=2", "optim.steps=1", "cache.variants=1")
    assert audiotrain.load("run").generate("left", duration=0.2).shape[0] == 2


def test_a_grown_model_starts_by_predicting_what_it_did_in_mono(trained):
    model = audiotrain.load(trained)
    tokens = torch.randint(32, (1, 4, 10))
    context = model.context([Prompt("a flute tune")])
    mono = model.lm.teacher_forced_logits(tokens, context)
    model.lm.grow_to_stereo()
    stereo = model.lm.teacher_forced_logits(tokens.repeat_interleave(2, 1), context)
    torch.testing.assert_close(stereo, mono.repeat_interleave(2, 1), atol=1e-5, rtol=0)


@pytest.mark.slow
def test_a_stereo_base_stays_stereo_and_cannot_be_made_mono(train, stereo_run):
    train(f"init_from={stereo_run}")
    assert audiotrain.load("run").channels == 2
    train(f"init_from={stereo_run}", "channels=2", "optim.steps=5")
    assert "is stereo" in train(f"init_from={stereo_run}", "channels=1", run="mono", code=2)


@pytest.mark.slow
def test_a_stereo_model_of_mono_recordings_is_pointed_out(train, panned):
    assert "two equal channels" in train("channels=2")
    assert "two equal channels" not in train("channels=2", dset=panned, run="other")


def test_a_voice_cannot_be_stereo(train_voice):
    assert "channels=2 is for music" in train_voice("channels=2", code=2)
