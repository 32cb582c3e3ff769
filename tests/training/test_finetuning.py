import os
import shutil
from pathlib import Path

import pytest
import torch
from helpers import assert_same_weights, checkpoint, make_speech, metrics, tone

import audiotrain
from audiotrain.config.compose import compose_settings
from audiotrain.metrics.music import perplexity
from audiotrain.nn.conditioners import Prompt

STILL = ("optim.steps=1", "optim.lr=1e-20")  # The weights stay as they were before the first update.


@pytest.fixture
def tones():
    for n in range(6):
        tone(f"tones/{n}.wav", 2)
        Path(f"tones/{n}.json").write_text('{"description": "a steady hum", "artist": "Aa"}')
    return Path("tones")


@pytest.fixture
def tune(cli, trained, tones):
    def run(*overrides, run="run", base=trained, code=0):
        brief = ("dataset.batch_size=4", "dataset.segment_duration=1", "generate.every_steps=0", "optim.steps=4")
        return cli(
            "solver=musicgen/mini",
            f"dset={tones}",
            f"init_from={base}",
            f"run_dir={run}",
            *brief,
            *overrides,
            code=code,
        )

    return run


def logits(model, prompt):
    return model.lm(torch.arange(24).view(1, 4, 6), model.context([prompt]))


def test_fine_tuning_has_defaults_of_its_own_that_the_command_overrides():
    rates = [compose_settings(more)["optim"]["lr"] for more in ([], ["init_from=x"], ["init_from=x", "lora.rank=8"])]
    assert rates == [3e-4, 2e-5, 2e-4]
    config = compose_settings(["continue_from=x", "optim.lr=1e-3"])
    assert (config["optim"]["lr"], config["schedule"]["cosine"]["warmup"]) == (1e-3, 20)


@pytest.mark.parametrize("lora", [0, 2])
def test_new_words_and_artists_grow_their_tables_and_old_ones_keep_their_meaning(tune, trained, lora):
    printed = tune(*STILL, f"lora.rank={lora}")
    assert "grown: the vocabulary, by 'hum', 'steady'" in printed
    assert "grown: the label artist, with Aa" in printed
    old = Prompt("a flute tune, folk", {"artist": "Bo"})
    for weights in ("ema", "raw"):
        tuned = audiotrain.load("run", weights=weights)
        assert tuned.labels == {"artist": ["Ana", "Bo", "Aa"]}
        torch.testing.assert_close(logits(tuned, old), logits(audiotrain.load(trained), old), atol=1e-6, rtol=0)
    assert checkpoint("run")["global_step"] == 1


@pytest.mark.slow
def test_new_letters_and_speakers_grow_a_voice_without_changing_what_it_said(cli, voice_run):
    make_speech(Path("czech"), 12, "abč", [("another", 0.12)])
    settings = ("dset=czech", f"init_from={voice_run}", "run_dir=run", "speech.ctc_weight=1", "generate.every_steps=0")
    printed = cli("solver=tts/mini", "speech.language=en", "datasource.guess.language=false", *settings, *STILL)
    assert "grown: the vocabulary, by 'č'" in printed
    assert "new: the head for speech.ctc_weight" in printed
    for weights in ("ema", "raw"):
        before, after = audiotrain.load(voice_run), audiotrain.load("run", weights=weights)
        assert torch.equal(*(model.generate_tokens("abcab", speaker="slow", seed=1) for model in (before, after)))
    assert "so another speaks" in cli("generate", "run", "--text", "čab", "--out", "a.wav")


def test_an_english_voice_fine_tunes_on_czech_with_no_vocabulary_step(cli, train_voice, data):
    for name in ("asterisk-en", "fillets-cs"):
        Path(name).mkdir()
        Path(name, "audio").symlink_to(data / name / "audio")
        Path(name, "metadata.csv").write_bytes(
            b"\n".join((data / name / "metadata.csv").read_bytes().splitlines()[:25])
        )
    train_voice("dataset.segment_duration=8", dset="asterisk-en", run="english")
    printed = cli(
        "solver=tts/mini", "dset=fillets-cs", "init_from=english", "run_dir=czech", "optim.steps=2", "cache.variants=1"
    )
    assert "the language changes from en to cs" in printed
    assert "never saw" not in cli("generate", "czech", "--text", "Máš 3 ryby.", "--out", "a.wav")


@pytest.mark.slow
@pytest.mark.parametrize("lora", [0, 4])
def test_a_fifty_step_fine_tune_exported_with_defaults_beats_its_base(cli, tune, trained, tones, lora):
    tune("optim.steps=50", f"lora.rank={lora}", "optim.ema={updates:10,decay:0.99}")
    cli("export", "run", "out")
    base, tuned = audiotrain.load(trained), audiotrain.load("out")
    tokens = [base.to_tokens(audiotrain.audio.read(path, 32000)[:32000]) for path in tones.glob("*.wav")]
    before, after = (sum(perplexity(model, tokens, [Prompt("a steady hum")] * 6)) for model in (base, tuned))
    assert after < 0.9 * before


@pytest.mark.slow
def test_a_fine_tune_starts_from_an_export_and_resumes_exactly_without_it(cli, tune, trained):
    cli("export", trained, "base")
    tune(base="base", run="whole")
    tune("trainer.max_steps=2", base="base")
    shutil.rmtree("base")
    assert "resuming from step 2" in tune(base="base")
    assert_same_weights("whole", "run")
    assert "init_from" in tune("optim.steps=9", code=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("transformer_lm.dim=64", "has width 32"),
        ("model=small", "transformer_lm.dim=1024 does not fit"),
        ("codec=encodec_32khz", "the spectral codec"),
        ("conditioners.description.model=t5", "model=t5 does not fit"),
        ("init_from=./nowhere", "does not exist"),
        ("freeze=encoder.*", "matches no weight"),
        ("freeze=*", "no weight to train"),
    ],
)
def test_what_cannot_be_mended_is_refused_in_a_line(tune, override, message):
    assert message in tune(override, code=2).splitlines()[-1]


@pytest.mark.slow
def test_music_and_speech_models_name_the_solver_that_they_need(tune, train_voice, trained, voice_run):
    assert "is a speech model. Use solver=tts" in tune(base=voice_run, code=2)
    assert "is a music model. Use solver=musicgen" in train_voice(f"init_from={trained}", code=2)


def test_frozen_weights_stay_and_the_rest_train(tune, trained):
    tune("freeze=[lm.embedding,*.self_attention.*]")
    before, after = audiotrain.load(trained).lm.state_dict(), audiotrain.load("run").lm.state_dict()
    same = {name for name in before if torch.equal(before[name], after[name])}
    assert same == {name for name in before if "embedding" in name or "self_attention" in name}


@pytest.mark.slow
def test_activation_checkpointing_changes_no_weight(train):
    train("transformer_lm.dropout=0.1", run="plain")
    train("transformer_lm.dropout=0.1", "transformer_lm.checkpointing=true")
    assert_same_weights("plain", "run")


@pytest.mark.slow
def test_a_lora_run_keeps_its_base_once_and_resumes_exactly(tune, trained):
    shutil.copytree(trained, "base")
    lora = ("lora.rank=2", "transformer_lm.checkpointing=true", "logging.every_steps=1")
    tune(*lora, base="base", run="whole")
    tune(*lora, "trainer.max_steps=2", base="base", run="before")
    shutil.rmtree("base")
    os.rename("before", "run")
    tune(*lora, base="base")
    assert_same_weights("whole", "run")
    assert metrics("run", "train/ce") == metrics("whole", "train/ce")
    assert all(
        "lora_" in name or name.endswith(("tables.0.weight", "text.embedding.weight"))
        for name in checkpoint("run")["state_dict"]
    )


def test_an_adapter_alone_is_small_and_equals_the_merged_model(cli, tune, trained):
    from audiotrain.checkpoints.loading import open_model

    cli("export", trained, "base")
    tune("lora.rank=2", "optim.steps=20", base="base")
    cli("export", "run", "merged")
    cli("export", "run", "adapter", "--adapter")
    assert os.path.getsize("adapter/adapter.safetensors") < 0.1 * os.path.getsize("merged/model.safetensors")
    prompt = Prompt("a steady hum", {"artist": "Aa"})
    for model in ("merged", "adapter"):
        torch.testing.assert_close(logits(audiotrain.load(model), prompt), logits(open_model("run"), prompt))
    os.rename("base", "moved")
    os.remove("adapter/base.safetensors")
    assert "--base" in cli("generate", "adapter", "--out", "a.wav", code=2)
    assert "other weights" in cli("generate", "adapter", "--out", "a.wav", "--base", "merged", code=2)
    cli("generate", "adapter", "--out", "a.wav", "--base", "moved")
    assert "no adapter" in cli("export", "merged", "again", "--adapter", code=2)


def test_an_adapter_loads_after_its_base_run_and_its_own_run_are_deleted(cli, tune, trained):
    tune("lora.rank=2", base=shutil.copytree(trained, "base"))
    expected = audiotrain.load("run").generate_tokens("a steady hum", seed=0)
    cli("export", "run", "adapter", "--adapter")
    shutil.rmtree("base")
    shutil.rmtree("run")
    os.rename("adapter", "moved")
    assert torch.equal(audiotrain.load("moved").generate_tokens("a steady hum", seed=0), expected)


@pytest.mark.slow
def test_a_model_card_gives_data_metrics_weights_and_inherited_licences(cli, songs, encodec_folder, t5_folder):
    from audiotrain.models.card import model_card

    chosen = (f"compression_model_checkpoint={encodec_folder}", f"conditioners.description.t5.name={t5_folder}")
    cli("model=mini", f"dset={songs}", "run_dir=run", *chosen, "optim.steps=1", "dataset.segment_duration=0.2")
    cli("export", "run", "out", "--weights", "raw")
    card = Path("out/README.md").read_text()
    for fact in (
        "the raw weights at step 1",
        "7 clips",
        "`valid/ce`",
        "not known here",
    ):
        assert fact in card
    assert str(encodec_folder.parent) not in card
    model = audiotrain.load("out")
    model.sources = {"codec": "facebook/encodec_32khz", "text encoder": "google-t5/t5-small"}
    assert "t5-small`. Licence: Apache 2.0" in model_card(model, "name", "audiotrain")
    assert "license: cc-by-nc-4.0" in model_card(model, "name", "audiotrain")
