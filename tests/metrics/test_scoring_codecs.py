"""`evaluate` and `compare` on codecs, and what the other commands make of a run that trains one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import SMALLEST, corpus_at, metrics, skip_unless_on_the_hub, tiny_codec_command
from serving import serving_in_thread

import audiotrain
from audiotrain import UserError, audio
from audiotrain.checkpoints.folder import RunFolder
from audiotrain.commands.main import main
from audiotrain.report.page import verdict_on

SMALL_LM = [setting for setting in SMALLEST if not setting.startswith("codec.")] + ["conditioners.beat.use=false"]
WHISPER = "openai/whisper-tiny"


class Pcm(audiotrain.Codec):
    """Rounds each sample to one of so many levels."""

    def __init__(self, levels=4096, rate=32000):
        super().__init__()
        self.sample_rate, self.hop, self.codebooks, self.codebook_size = rate, 1, 1, levels

    def encode(self, audio):
        return ((audio.clamp(-1, 1) + 1) / 2 * (self.codebook_size - 1)).round().long()[:, None]

    def decode(self, tokens):
        return tokens[:, 0] / (self.codebook_size - 1) * 2 - 1


class Ranged(Pcm):
    """Clips the audio to the peak of what it was fitted on."""

    def __init__(self, levels=4096, rate=32000):
        super().__init__(levels, rate)
        self.register_buffer("peak", torch.zeros(()))

    def fit(self, excerpts):
        self.peak.fill_(max(excerpt.abs().max() for excerpt in excerpts))

    def decode(self, tokens):
        return super().decode(tokens).clamp(-self.peak, self.peak)


@pytest.fixture
def plugged_in(own_registry):
    audiotrain.register("codec", "pcm")(Pcm)
    audiotrain.register("codec", "ranged")(Ranged)


def noise(folder, peak=0.5, count=1, seconds=0.5):
    for number in range(count):
        samples = np.random.default_rng([number, round(100 * peak)]).uniform(-peak, peak, round(32000 * seconds))
        audio.write(Path(folder, f"{number}.wav"), samples.astype(np.float32), 32000)
    return folder


def test_rounding_gets_the_scores_that_theory_gives():
    found = audiotrain.evaluate(Pcm(256), noise("noise"))
    assert (found["clips"], found["split"], found["real"]) == (1, "given", {})
    scores = found["codec"]
    assert scores["bit_rate"] == 8 * 32000
    assert scores["codebook_use"] == pytest.approx(0.5, abs=0.01)  # The noise spans half of full scale.
    assert scores["si_snr"] == pytest.approx(7 * 6.02, abs=0.2)
    assert scores["stft_distance"] < 0.01
    assert min(scores["onset_correlation"], scores["chroma_correlation"]) > 0.999


def test_codecs_of_any_rate_are_compared_on_the_same_original(cli, plugged_in):
    command = ("compare", "pcm", "pcm", "codec.rate=16000", "--dset", noise("noise"), "--task", "music")
    whole, half = json.loads(cli(*command, "--json")).values()
    assert whole["codec"]["si_snr"] > 60
    assert half["codec"]["si_snr"] == pytest.approx(0, abs=0.7)  # Half of white noise's power is lost.
    line = next(line for line in cli(*command).splitlines() if line.startswith("pcm rate=16000"))
    assert line.split()[2] == "192,000"


def test_a_codec_is_fitted_on_the_training_audio_and_scored_on_the_test_audio(plugged_in):
    quiet, loud = noise("quiet", 0.05), noise("loud", 0.5)
    unfitted = Ranged()
    clipped = audiotrain.evaluate(unfitted, quiet, overrides={"datasource.evaluate": loud}, task="music")
    assert (clipped["split"], clipped["fitted_clips"]) == ("test", 1)
    assert clipped["codec"]["si_snr"] < 10
    assert unfitted.peak == 0
    whole = audiotrain.evaluate("ranged", loud, overrides={"datasource.evaluate": quiet}, task="music")
    assert whole["codec"]["si_snr"] > 40


def test_one_folder_is_split_for_a_codec_that_needs_fitting(cli, plugged_in):
    printed = cli("compare", "ranged", "pcm", "--dset", noise("noise", count=10), "--task", "music")
    assert "1 validation excerpt" in printed
    assert "ranged was fitted on other audio, in 9 clips" in printed
    assert "too little audio to hold any out" in cli("evaluate", "ranged", "--dset", noise("one"), code=2)


def test_silent_excerpts_are_left_out():
    audio.write("gap.wav", np.pad(np.random.default_rng(0).uniform(-0.5, 0.5, 8000), (0, 152_000)), 8000)
    assert audiotrain.evaluate(Pcm(rate=8000), "gap.wav", task="music")["clips"] == 1


def test_captions_of_music_are_not_transcripts_and_plug_in_metrics_apply(songs, own_registry):
    @audiotrain.register("metric", "levels")
    class Levels(audiotrain.Metric):
        def __call__(self, sounds, texts, sample_rate):
            return len(np.unique(np.concatenate(sounds)))

    found = audiotrain.evaluate(Pcm(4), songs, limit=2)
    assert found["real"].keys() == {"levels"}
    assert found["codec"]["levels"] <= 4 < found["real"]["levels"]


@pytest.mark.slow
def test_speech_also_gets_wer_and_mos_unless_its_texts_are_captions(prompts):
    skip_unless_on_the_hub(WHISPER)
    good, bad = audiotrain.compare(Pcm(), Pcm(rate=500), dset=prompts, asr=WHISPER, limit=2).values()
    assert good["codec"]["wer"] == pytest.approx(good["real"]["wer"], abs=0.15)
    assert good["codec"]["mos"] == pytest.approx(good["real"]["mos"], abs=0.5)
    assert bad["codec"]["wer"] > good["codec"]["wer"] + 0.3
    assert bad["codec"]["mos"] < good["codec"]["mos"] - 0.5

    audio.write("captioned/a.wav", corpus_at(prompts).clips[0].read(16000), 16000)
    Path("captioned/a.txt").write_text("dry rap vocal")
    captioned = audiotrain.evaluate(Pcm(), "captioned", asr=WHISPER)
    assert captioned["real"].keys() == {"mos"}
    assert "--task speech" in str(captioned)
    assert audiotrain.evaluate(Pcm(), "captioned", asr=WHISPER, task="speech")["real"]["wer"] >= 1


def test_a_runs_scores_are_those_of_training_and_reach_compare_and_the_card(cli, codec_run):
    shutil.copytree(codec_run, "run")
    shutil.rmtree("run/evaluations")
    found = json.loads(cli("evaluate", "run", "--checkpoint", "last", "--json"))
    assert (found["step"], found["weights"], found["split"]) == (4, "ema", "validation")
    distance = found["codec"]["stft_distance"]
    assert metrics("run", "evaluate/codec/stft_distance")[-1] == (4, pytest.approx(distance))
    assert audiotrain.compare("run").runs[0].scores["stft_distance"] == distance
    cli("export", "run", "out", "--checkpoint", "last")
    assert f"`codec/stft_distance`: {distance:.4g}" in Path("out/README.md").read_text()
    assert "Give held-out audio with --dset" in cli("evaluate", "out", code=2)


def test_scores_on_a_runs_training_audio_come_with_a_warning(cli, codec_run, songs):
    assert "inflates its scores" in cli("compare", codec_run, "--dset", songs, "--limit", 1, "--task", "music")


def test_a_models_codec_is_scored_as_it_was_fitted_and_the_result_is_not_kept(cli, trained, songs):
    shutil.copytree(trained, "run")
    found = json.loads(cli("evaluate", "run", "--codec", "--dset", songs, "--limit", 1, "--task", "music", "--json"))
    assert not Path("run/evaluations").exists()
    taken_out = audiotrain.evaluate(audiotrain.load(trained).codec, songs, limit=1, task="music")
    assert taken_out["codec"] == found["codec"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("evaluate", "spectral"), "Give audio with --dset"),
        (("evaluate", "spectral", "--checkpoint", "last"), "names a kind of codec"),
        (("evaluate", "RUN", "--scorer", "none"), "--scorer is for a model"),
        (("evaluate", "RUN", "codec.width=3"), "already trained"),
        (("evaluate", "RUN", "codec.codebooks=2"), "Only DAC and Mimi"),
        (("compare", "spectral", "mimi"), "add the audio to score them on"),
        (("compare", "RUN", "--limit", "3"), "Add --dset"),
        (("compare", "codec.codebooks=2", "mimi", "--dset", "."), "Put it after that codec"),
    ],
)
def test_a_mistake_is_refused_with_its_fix(cli, codec_run, arguments, message):
    assert message in cli(*(codec_run if argument == "RUN" else argument for argument in arguments), code=2)


def test_compare_warns_of_other_losses_between_codec_runs(codec_run, trained):
    config = Path(shutil.copytree(codec_run, "other"), "config.yaml")
    assert not audiotrain.compare(codec_run, "other").warnings
    config.write_text(config.read_text().replace("\nsample_rate: null", "\nsample_rate: 16000"))
    (warning,) = audiotrain.compare(codec_run, "other").warnings
    assert "differ in sample_rate, so their losses may measure different things" in warning
    assert "only some of the runs train a codec" in audiotrain.compare(codec_run, trained).warnings[0]


def test_the_report_sets_each_round_trip_beside_its_real_clip(cli, codec_run):
    assert "left out" not in cli("report", codec_run, "--out", "report.html")
    page = Path("report.html").read_text()
    assert [part.split("<")[0] for part in page.split("<figcaption>")[1:]] == ["Real audio", "Step 2", "Step 4"]
    assert "onset correlation" in page
    assert "prompt and seed" not in page


def test_a_codec_gets_no_verdict_of_overfitting():
    records = [{"step": step, "train/loss": 9 - step, "valid/loss": step} for step in (1, 2, 3)]
    assert verdict_on(records)[1]
    verdict, worrying = verdict_on(records, is_codec=True)
    assert "lowest at step 1" in verdict
    assert not worrying


def test_a_server_shows_a_codecs_run_and_refuses_to_generate_from_it(codec_run):
    with serving_in_thread(codec_run) as client:
        assert client.get("/v1/models")["data"] == []
        assert client.get("/api/runs/mini")["evaluation"]["table"][1] == ["bit rate (bit/s)", "800"]
        assert client.get("/api/runs/mini/samples/4/0/real").startswith(b"RIFF")
        for name, status in [("mini", 400), ("mini@4", 400), (None, 404)]:
            assert "is a codec" in client.refusal("/v1/audio/music", {"model": name, "input": "a"}, status)


@pytest.mark.slow
def test_doctor_makes_a_round_trip_with_the_trials_checkpoint(songs):
    diagnosis = audiotrain.doctor(overrides=tiny_codec_command("mini", songs, "run"))
    assert diagnosis.ok
    assert diagnosis.estimate.steps == 4
    assert "0.8 kbit/s" in next(check.detail for check in diagnosis.checks if check.name == "round trip")


@pytest.fixture(scope="module")
def on_tokens(codec_run, songs, tmp_path_factory):
    """`lm`, a model on the tokens of `codec`, and `tuned`, which is that codec with a fine-tuned decoder."""
    folder = tmp_path_factory.mktemp("on_tokens")
    codec = shutil.copytree(codec_run, folder / "codec")
    assert main(lm_command(codec, songs, folder / "lm")) == 0
    tuning = (f"init_from={codec}", "freeze=[encoder,quantizer]", "optim.lr=1e-2")
    assert main(tiny_codec_command(None, songs, folder / "tuned", *tuning)) == 0
    return folder


def lm_command(codec, songs, run):
    return [*SMALL_LM, f"dset={songs}", f"run_dir={run}", f"compression_model_checkpoint={codec}", "optim.steps=1"]


@pytest.mark.slow
def test_a_model_is_scored_and_served_with_another_decoder(cli, on_tokens):
    lm, tuned = shutil.copytree(on_tokens / "lm", Path("lm")), on_tokens / "tuned"
    with_decoder = audiotrain.evaluate(lm, scorer="none", decoder=tuned)
    assert not RunFolder(lm).evaluations()
    assert with_decoder["codec"]["perplexity"] != audiotrain.evaluate(lm, scorer="none")["codec"]["perplexity"]
    assert audiotrain.evaluate(lm, codec=True, decoder=tuned)["codec"] == audiotrain.evaluate(tuned)["codec"]
    with pytest.raises(UserError, match="add --codec"):
        audiotrain.evaluate(lm, task="music")

    request = {"input": "a tune", "duration": 0.3, "seed": 1, "response_format": "pcm"}
    sounds = []
    for decoder in (None, tuned):
        with serving_in_thread(lm, decoder=decoder) as client:
            sounds.append(client.get("/v1/audio/music", request))
            assert client.get("/v1/audio/music", request) == sounds[-1]
    assert sounds[0] != sounds[1]


@pytest.mark.slow
def test_models_codecs_differ_when_their_tokens_do_whatever_the_paths(cli, on_tokens, songs):
    cli(*lm_command(on_tokens / "tuned", songs, "same"))
    assert not audiotrain.compare(on_tokens / "lm", "same").warnings

    codec = shutil.copytree(on_tokens / "codec", Path("codec").absolute())
    cli(*lm_command(codec, songs, "before"))
    RunFolder(codec).checkpoint(RunFolder(codec).best()).unlink()
    cli(*lm_command(codec, songs, "after"))
    assert "different codecs (other weights)" in audiotrain.compare("before", "after").warnings[0]
