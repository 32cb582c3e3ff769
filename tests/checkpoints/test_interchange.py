import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import ROOT, save_encodec, save_musicgen, skip_unless_on_the_hub, tone, with_melody

import audiotrain
from audiotrain import audio
from audiotrain.codec import chroma
from audiotrain.corpus import demo
from audiotrain.nn.conditioners import Prompt

PROMPTS = ["calm piano", "a much longer prompt about loud guitars and drums"]
AUDIOCRAFT = ROOT / "tests/stored/audiocraft"
BRIEF = ("dataset.segment_duration=0.4", "dataset.batch_size=2", "optim.steps=3", "generate.every_steps=0")


VARIANTS = ["musicgen_folder", "stereo_folder", "melody_folder", "stereo_melody_folder"]


@torch.no_grad()
def assert_agrees_with_transformers(ours, folder, frames=12):
    from transformers import AutoModelForTextToWaveform, AutoTokenizer

    theirs = AutoModelForTextToWaveform.from_pretrained(folder, dtype=torch.float32)
    has_melody = theirs.config.model_type == "musicgen_melody"
    texts = PROMPTS[1:] if has_melody else PROMPTS  # There, transformers gives a caption's padding positions too.
    inputs = dict(AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="pt"))
    prompts = [Prompt(text) for text in texts]
    options = {}
    if has_melody:
        samples = demo.tune("flute", "D", 120, np.random.default_rng(0))
        audio.write("tune.flac", samples, demo.RATE)
        options["melody"] = "tune.flac"
        tune = chroma.chroma_of([audio.read("tune.flac", chroma.RATE)])
        inputs["input_features"] = torch.eye(12)[tune.tolist()][None]
        prompts = [with_melody(prompt, tune) for prompt in prompts]

    tokens = torch.randint(2049, (len(texts), ours.lm.codebooks, 9), generator=torch.manual_seed(0))
    logits = ours.lm(tokens, ours.context(prompts)).transpose(1, 2).flatten(0, 1)
    expected = theirs(**inputs, decoder_input_ids=tokens.flatten(0, 1)).logits[:, -9:]
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)

    heard, decode = [], theirs.audio_encoder.decode
    theirs.audio_encoder.decode = lambda codes, **options: heard.append(codes[0]) or decode(codes, **options)
    sound = theirs.generate(**inputs, do_sample=False, guidance_scale=3, max_new_tokens=frames + 3)
    made = ours.generate_tokens(texts, duration=frames / 50, temperature=0, guidance=3, **options)
    assert torch.equal(made, torch.stack(heard, 2).flatten(1, 2))
    assert len(made.unique()) > 4
    torch.testing.assert_close(torch.from_numpy(ours.to_audio(made)), sound.squeeze(1), atol=1e-4, rtol=0)


def edit_config(folder, change):
    config = json.loads(Path(folder, "config.json").read_text())
    change(config)
    Path(folder, "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_transformers_musicgen_gives_its_own_logits_tokens_and_sound(request, variant):
    folder = request.getfixturevalue(variant)
    assert_agrees_with_transformers(audiotrain.load(folder), folder)


def test_sharded_half_precision_files_with_old_weight_norm_names_load(musicgen_folder):
    from transformers import MusicgenForConditionalGeneration

    os.remove(shutil.copytree(musicgen_folder, Path("old")) / "model.safetensors")
    MusicgenForConditionalGeneration.from_pretrained(musicgen_folder).half().save_pretrained(
        "old", max_shard_size="2MB"
    )

    def old(text):
        return text.replace("parametrizations.weight.original0", "weight_g").replace(
            "parametrizations.weight.original1", "weight_v"
        )

    shards, index = sorted(Path("old").glob("*.safetensors")), Path("old/model.safetensors.index.json")
    for shard in shards:
        weights = {old(name): tensor for name, tensor in safetensors.torch.load(shard.read_bytes()).items()}
        safetensors.torch.save_file(weights, shard, {"format": "pt"})
    index.write_text(old(index.read_text()))
    assert len(shards) > 1
    assert "weight_g" in index.read_text()
    expected = {name: t.half().float() for name, t in audiotrain.load(musicgen_folder).state_dict().items()}
    torch.testing.assert_close(audiotrain.load("old").state_dict(), expected, atol=0, rtol=0)


@pytest.mark.slow
def test_the_real_small_size_loads_by_name_and_shape():
    from transformers import T5Config, T5EncoderModel

    t5 = T5EncoderModel(T5Config(d_model=768, d_ff=3072, num_layers=12, num_heads=12))
    size = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "ffn_dim": 4096}
    try:
        model = audiotrain.load(save_musicgen("small", save_encodec("encodec"), t5, **size))
        assert round(sum(weight.numel() for weight in model.parameters()) / 1e6) == 587
        assert model.generate("calm piano", duration=0.04).shape == (1280,)
    finally:
        shutil.rmtree("small", ignore_errors=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["small", "stereo-small", "melody"])
def test_a_published_musicgen_agrees_with_transformers(name):
    name = f"facebook/musicgen-{name}"
    skip_unless_on_the_hub(name)
    assert_agrees_with_transformers(audiotrain.load(name, device="cpu"), name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("stereo_folder", ["lora.rank=0"]),
        ("stereo_folder", ["lora.rank=4"]),
        ("melody_folder", ["lora.rank=0"]),
        ("stereo_melody_folder", ["lora.rank=4"]),
        ("musicgen_folder", ["channels=2", "lora.rank=4"]),
        ("melody_folder", ["channels=2"]),
    ],
)
def test_stereo_and_melody_fine_tunes_export_to_transformers(request, cli, songs, variant, changes):
    base = request.getfixturevalue(variant)
    cli(f"dset={songs}", f"init_from={base}", "run_dir=run", "optim.lr=1e-2", *BRIEF, *changes)
    cli("export", "run", "out", "--format", "transformers")
    tuned = audiotrain.load("run")
    assert tuned.channels == (1 if changes == ["lora.rank=0"] and variant == "melody_folder" else 2)
    assert not torch.equal(*(m.lm.transformer.blocks[0].up.weight for m in (tuned, audiotrain.load(base))))
    assert_agrees_with_transformers(tuned, "out")


@pytest.mark.slow
def test_a_melody_model_from_a_plain_folder_is_one_of_transformers(cli, encodec_folder):
    for name in "abc":
        tone(f"album/{name}.wav")
    parts = (f"compression_model_checkpoint={encodec_folder}", "conditioners.description.t5.name=t5-small")
    printed = cli(
        "solver=musicgen/melody", "model=tiny", "transformer_lm.dim=32", "dset=album", "run_dir=run", *parts, *BRIEF
    )
    assert 'the caption "my music"' in printed
    cli("export", "run", "out", "--format", "transformers")
    assert_agrees_with_transformers(audiotrain.load("run"), "out")


@pytest.mark.slow
@pytest.mark.parametrize("lora", [0, 4])
def test_a_fine_tune_exports_to_transformers_and_runs_in_its_pipeline(cli, songs, musicgen_folder, lora):
    from transformers import AutoProcessor, pipeline

    cli(f"dset={songs}", f"init_from={musicgen_folder}", "run_dir=run", f"lora.rank={lora}", "optim.lr=1e-2", *BRIEF)
    cli("export", "run", "out", "--format", "transformers")
    tuned = audiotrain.load("run")
    assert not torch.equal(*(m.lm.transformer.blocks[0].up.weight for m in (tuned, audiotrain.load(musicgen_folder))))
    assert_agrees_with_transformers(tuned, "out")
    assert AutoProcessor.from_pretrained("out")(text=["calm piano"]).input_ids[
        0
    ] == tuned.conditioner.text.tokenizer.encode("calm piano")
    made = pipeline("text-to-audio", "out")("calm piano", generate_kwargs={"max_new_tokens": 8})
    assert (made["sampling_rate"], made["audio"].size) == (32000, 5 * 640)
    assert "library_name: transformers" in Path("out/README.md").read_text()


def test_a_model_that_transformers_cannot_express_names_each_setting(cli, trained):
    printed = cli("export", trained, "out", "--format", "transformers", code=2)
    for setting in ("codec=encodec_32khz", "conditioners.description.model=t5", "conditioners.labels.names"):
        assert setting in printed
    assert not os.listdir()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda config: config["decoder"].update(audio_channels=2), "differ in their codebooks"),
        (lambda config: config.update(model_type="musicgen_melody", num_chroma=24), "12 pitch classes"),
        (lambda config: config["decoder"].update(num_hidden_layers=3), "lacks the weights"),
        (lambda config: config["decoder"].update(_attn_implementation="nobody/kernel"), "never run"),
    ],
)
def test_a_musicgen_that_cannot_be_used_is_refused_with_the_reason(cli, songs, musicgen_folder, change, message):
    edit_config(shutil.copytree(musicgen_folder, "odd"), change)
    assert message in cli(f"dset={songs}", "init_from=odd", *BRIEF, code=2)


@pytest.mark.slow
def test_audiocrafts_export_gives_its_own_logits_tokens_and_sound():
    model, expected = audiotrain.load(AUDIOCRAFT), torch.load(AUDIOCRAFT / "expected.pt", weights_only=True)
    logits = model.lm(expected["tokens"], model.context([Prompt("calm piano")])).transpose(1, 2)
    torch.testing.assert_close(logits, expected["logits"], atol=1e-4, rtol=0)
    assert torch.equal(model.generate_tokens(["calm piano"], duration=0.3, temperature=0), expected["greedy"])
    assert len(expected["codes"].unique()) > 8
    assert torch.equal(model.codec.encode(expected["sound"][0]), expected["codes"])
    torch.testing.assert_close(model.codec.decode(expected["codes"]), expected["decoded"][0], atol=1e-5, rtol=0)


@pytest.mark.slow
def test_audiocrafts_continue_from_fine_tunes_its_export_for_transformers(cli, songs):
    cli(
        "solver=musicgen/musicgen_base_32khz",
        f"dset={songs}",
        f"continue_from={AUDIOCRAFT}/state_dict.bin",
        "run_dir=run",
        *BRIEF,
    )
    cli("export", "run", "out", "--format", "transformers")
    assert torch.equal(
        *(audiotrain.load(model).generate_tokens("piano", seed=1, duration=0.2) for model in ("run", "out"))
    )


def edited_audiocraft(old="", new="", half=False):
    shutil.copytree(AUDIOCRAFT, "model")
    package = torch.load("model/state_dict.bin", weights_only=True)
    assert old in package["xp.cfg"]
    weights = {name: tensor.half() if half else tensor for name, tensor in package["best_state"].items()}
    torch.save(package | {"xp.cfg": package["xp.cfg"].replace(old, new), "best_state": weights}, "model/state_dict.bin")


@pytest.mark.slow
def test_a_half_precision_audiocraft_export_whose_codec_is_only_named_loads_that_codec():
    audiotrain.load(AUDIOCRAFT).codec.model.save_pretrained("facebook/encodec_32khz")  # A folder stands in for the hub.
    edited_audiocraft(half=True)
    os.replace("model/named_codec.bin", "model/compression_state_dict.bin")
    torch.testing.assert_close(
        audiotrain.load("model").state_dict(), audiotrain.load(AUDIOCRAFT).state_dict(), atol=2e-3, rtol=0
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("interleave_stereo_codebooks:\n  use: false", "interleave_stereo_codebooks:\n  use: true", "other codebooks"),
        ("\nconditioners:\n", "\nconditioners:\n  self_wav: {model: chroma_stem}\n", "fuser.cross"),
        ("positional_embedding: sin", "positional_embedding: rope", "positional_embedding=rope"),
        ("card: 32", "card: 64", "other codebooks"),
        ("device: cpu", "device: !!python/object/apply:os.mkdir [ran]", "not an AudioCraft export"),
    ],
)
def test_an_audiocraft_model_that_cannot_be_used_is_refused_with_the_reason(cli, old, new, message):
    edited_audiocraft(old, new)
    assert message in cli("generate", "model", "--out", "a.wav", code=2)
    assert "is an AudioCraft codec" in cli("generate", "model/compression_state_dict.bin", "--out", "a.wav", code=2)
    assert not Path("ran").exists()


@pytest.mark.slow
def test_an_export_for_audiocraft_holds_what_its_own_export_did(cli):
    cli("export", AUDIOCRAFT, "out", "--format", "audiocraft")
    for name in ("state_dict.bin", "compression_state_dict.bin"):
        ours, theirs = (torch.load(Path(folder, name), weights_only=True) for folder in ("out", AUDIOCRAFT))
        torch.testing.assert_close(ours["best_state"], theirs["best_state"], atol=0, rtol=0)
    assert "MusicGen.get_pretrained" in Path("out/README.md").read_text()


@pytest.mark.parametrize(
    ("model", "message"), [("trained", "codec=encodec_32khz"), ("musicgen_folder", "none that AudioCraft knows")]
)
def test_a_model_that_audiocraft_cannot_express_is_refused_with_the_reason(request, cli, model, message):
    assert message in cli("export", request.getfixturevalue(model), "out", "--format", "audiocraft", code=2)
    assert not os.listdir()


@pytest.mark.slow
def test_a_local_folder_with_a_publishers_name_does_not_hide_the_hub(cli):
    Path("google-t5").mkdir()
    assert "a transformers model of type t5" in cli("generate", "google-t5/t5-small", "--out", "a.wav", code=2)
