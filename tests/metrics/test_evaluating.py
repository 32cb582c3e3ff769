import json
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
import torch
from helpers import make_songs, metrics

import audiotrain
from audiotrain.corpus import demo
from audiotrain.metrics import musical
from audiotrain.metrics.copying import copied_shares
from audiotrain.metrics.embeddings import Scorer, frechet
from audiotrain.metrics.music import perplexity
from audiotrain.model.conditioner import Prompt


@pytest.fixture(scope="module")
def clap_folder(tmp_path_factory):
    """CLAP's real architecture, narrow and with random weights."""
    import transformers as hf

    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("clap")
    text = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    audio = {"patch_embeds_hidden_size": 8, "hidden_size": 64, "depths": [1] * 4, "num_attention_heads": [1] * 4}
    hf.ClapModel(hf.ClapConfig(text_config=text, audio_config=audio, projection_dim=8)).save_pretrained(folder)
    hf.ClapFeatureExtractor(truncation="rand_trunc").save_pretrained(folder)
    hf.AutoTokenizer.from_pretrained("FacebookAI/roberta-base").save_pretrained(folder)
    return folder


def tunes(instrument, seeds):
    return [demo.tune(instrument, "D", 120, np.random.default_rng(seed))[:32000] for seed in seeds]


def test_the_frechet_distance_equals_the_textbook_formula():
    a, b = torch.randn(2, 60, 5, dtype=torch.double, generator=torch.manual_seed(0))
    b = b @ torch.rand(5, 5, dtype=torch.double) + 1
    p, q = a.T.cov().numpy(), b.T.cov().numpy()
    expected = float((a.mean(0) - b.mean(0)).square().sum()) + np.trace(p + q - 2 * scipy.linalg.sqrtm(p @ q).real)
    assert frechet(a, b) == pytest.approx(expected)
    assert frechet(a[:3], a[:3]) == pytest.approx(0, abs=1e-9)


def test_whispers_encoder_puts_one_instrument_nearer_to_itself_than_to_another():
    scorer = Scorer("openai/whisper-tiny", torch.device("cpu"))
    sets = (tunes("flute", [0, 1, 2]), tunes("flute", [3, 4, 5]), tunes("organ", [0, 1, 2]))
    flutes, more_flutes, organs = (scorer.audio(sounds, 32000) for sounds in sets)
    assert frechet(flutes, more_flutes) < frechet(flutes, organs)


def test_clap_embeddings_give_transformers_own_similarity(clap_folder):
    import soxr
    from transformers import ClapModel, ClapProcessor

    scorer, sounds, texts = (
        Scorer(str(clap_folder), torch.device("cpu")),
        tunes("flute", [0, 1]),
        ["a flute", "loud drums"],
    )
    resampled = [soxr.resample(sound, 32000, 48000) for sound in sounds]
    processor = ClapProcessor.from_pretrained(clap_folder)
    inputs = {
        **processor(audio=resampled, sampling_rate=48000, return_tensors="pt"),
        **processor(text=texts, padding=True, return_tensors="pt"),
    }
    theirs = ClapModel.from_pretrained(clap_folder)(**inputs)
    ours = scorer.audio(sounds, 32000) @ scorer.text(texts).T
    torch.testing.assert_close(ours.float(), theirs.audio_embeds @ theirs.text_embeds.T, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("caption", "scale", "tempo"),
    [
        ("flute, D major, 120 bpm", 2, 120),
        ("in F# minor at 92.5 BPM", 9, 92.5),
        ("B flat major", 10, None),
        ("Am, slow", 0, None),
        ("A major hit", 9, None),
        ("a calm tune", None, None),
    ],
)
def test_key_and_tempo_are_read_from_captions(caption, scale, tempo):
    assert (musical.asked_scale(caption), musical.asked_tempo(caption)) == (scale, tempo)


def test_key_and_tempo_match_true_captions_and_not_false_ones():
    asked = [("flute", "C", 90), ("piano", "E", 120), ("organ", "A", 150), ("piano", "F", 90)]
    sounds = [np.concatenate([demo.tune(*one, np.random.default_rng(n)) for n in (1, 2)]) for one in asked]
    assert musical.matches([f"{key} major, {bpm} bpm" for _, key, bpm in asked], sounds, 32000) == {
        "key": 1,
        "tempo": 1,
    }
    assert musical.matches(["Ab major, 100 bpm"] * 4, sounds, 32000) == {"key": 0, "tempo": 0}


def test_copying_is_found_despite_slips_and_never_in_silence_or_new_music():
    rng = np.random.default_rng(0)
    song, new = rng.integers(2048, size=(2, 900))
    song[:200] = 7
    slipped = np.where(np.arange(200) % 9, song[400:600], 0)
    samples = [song[700:900], slipped, np.concatenate([new[:100], song[300:400]]), new[:200], song[:200], song[300:310]]
    assert copied_shares(samples, [new[500:503], song], 50) == pytest.approx([1, 1, 0.55, 0, 0, 0], abs=0.02)


def test_perplexity_for_each_codebook_adds_up_to_the_loss(trained):
    model, prompt = audiotrain.load(trained), Prompt("a flute tune")
    tokens = model.to_tokens(tunes("flute", [0])[0])
    loss = model.lm.loss(tokens[None], model.context([prompt])).item() / tokens.numel()
    assert np.log(perplexity(model, [tokens], [prompt])).mean() == pytest.approx(loss, rel=1e-5)


def test_evaluate_scores_music_beside_real_audio_and_its_round_trip(cli, trained, clap_folder):
    shutil.copytree(trained, "run")
    found = json.loads(cli("evaluate", "run", "--dset", make_songs(Path("new"), 4), "--scorer", clap_folder, "--json"))
    assert (found["scorer"], found["clips"]) == (str(clap_folder), 4)
    for row in ("real", "codec", "model"):
        assert len(found[row]["perplexity"]) == 4
        assert found[row].keys() >= {"fad", "text_similarity", "copied"}
    assert found["real"]["most_copied"] == 1  # These are the training songs again.
    assert found["model"]["copied"] == 0
    assert "codec round trip" in cli("evaluate", "run", "--scorer", "none")
    cli("export", "run", "out")
    assert "`model/perplexity_1`" in Path("out/README.md").read_text()


def test_a_model_that_has_learnt_its_song_by_heart_is_shown_to_copy(train, cli):
    Path("one").mkdir()
    audiotrain.audio.write("one/a.wav", demo.tune("piano", "D", 150, np.random.default_rng(0))[:48000], 32000)
    train("optim.steps=150", "optim.lr=2e-2", "cache.variants=1", "dataset.segment_duration=2", dset="one")
    printed = cli("evaluate", "run", "--dset", "one", "--scorer", "none")
    assert "trained on 1 file of these" in printed
    assert "Step 150, ema weights" in printed
    assert json.loads(Path("run/evaluations/given_step_000150_ema.json").read_text())["model"]["copied"] > 0.9
    cli("report", "run")  # One song leaves nothing to hold out, so this result is all that the report can show.
    assert "copied from training" in Path("run/report.html").read_text()
    cli("export", "run", "out")
    assert "model/copied" not in Path("out/README.md").read_text()


def test_what_cannot_be_measured_is_said_with_the_remedy(cli, trained, monkeypatch):
    cli("export", trained, "out")
    config = Path("out/config.json")
    config.write_text(config.read_text().replace('"window": 50', '"window": 150'))
    assert "--dset PATH" in cli("evaluate", "out", code=2)
    make_songs(Path("new")).joinpath("7.json").write_text('{"bpm": 120}')
    monkeypatch.setitem(sys.modules, "librosa", None)
    monkeypatch.setattr("audiotrain.cli.evaluate.CLAP", "./no-clap")
    printed = cli("evaluate", "out", "--dset", "new")
    for remedy in ("pip install librosa", "need the training audio", "openai/whisper-tiny"):
        assert remedy in printed
    assert "Cannot load the scorer" in cli("evaluate", "out", "--dset", "new", "--scorer", "./no-clap", code=2)


def test_a_run_evaluates_at_intervals_without_changing_its_weights(train):
    train(run="plain")
    train("evaluate.every_steps=2", "evaluate.scorer=none", "logger=csv")
    assert [step for step, _ in metrics("run", "evaluate/model/perplexity_1")] == [2, 4]
    assert metrics("run", "train/ce") == metrics("plain", "train/ce")
    assert "train/ce" in Path("run/csv/version_0/metrics.csv").read_text()


def test_a_run_without_a_cache_says_that_it_cannot_measure_copying(train, cli):
    train("evaluate.every_steps=4", "evaluate.scorer=none", "cache.use=false")
    assert metrics("run", "evaluate/model/perplexity_1")
    assert not metrics("run", "evaluate/model/copied")
    cli("report", "run")
    assert "Copying needs cache.use=true" in Path("run/report.html").read_text()


@pytest.mark.skipif(bool(find_spec("wandb")), reason="wandb is installed")
def test_a_logger_that_is_not_installed_is_named_before_training(train):
    assert "pip install" in train("logger=wandb", code=2)
