"""Exports, loaded by the packages that they are for. `make test-peers` installs those, and runs these."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, save_musicgen, skip_unless_on_the_hub, with_melody

import audiotrain
from audiotrain import audio
from audiotrain.corpus import demo
from audiotrain.models.melody import pitch_classes_of
from audiotrain.nn.conditioners import Prompt

pytestmark = pytest.mark.slow

BRIEF = ("dataset.batch_size=2", "optim.steps=3", "generate.every_steps=0", "run_dir=run")


def python_of(environment):
    if not (ROOT / environment / ".ready").exists():
        pytest.skip(f"{environment} is not installed")
    return ROOT / environment / "bin/python"


def ask(python, script, model, **request):
    torch.save(request, "request.pt")
    done = subprocess.run([python, Path(__file__).with_name(script), model], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return torch.load("answer.pt", weights_only=True)


@pytest.mark.parametrize(
    ("channels", "melody", "width"), [(1, False, 512), (2, False, 32), (1, True, 32), (2, True, 32)]
)
@torch.no_grad()
def test_audiocraft_loads_an_export_and_computes_what_we_do(cli, encodec_folder, channels, melody, width):
    from transformers import T5EncoderModel

    python = python_of(".venv-peers")
    t5 = T5EncoderModel.from_pretrained("google-t5/t5-small")
    t5.encoder.final_layer_norm.weight *= 1.5  # Its own weights must travel with it.
    save_musicgen("base", encodec_folder, t5, channels, melody, hidden_size=width, ffn_dim=2 * width)
    cli("export", "base", "out", "--format", "audiocraft")
    ours = audiotrain.load("base")

    prompt, options, tune = Prompt("calm piano"), {}, None
    if melody:
        audio.write("tune.flac", demo.tune("flute", "D", 120, np.random.default_rng(0)), demo.RATE)
        tune = torch.from_numpy(audio.read("tune.flac", 32000))[None]
        prompt, options = with_melody(prompt, pitch_classes_of(tune[0].numpy(), 32000)), {"melody": "tune.flac"}
    tokens = torch.randint(2049, (1, 4 * channels, 9), generator=torch.manual_seed(0))
    theirs = ask(python, "in_audiocraft.py", "out", text=prompt.text, tokens=tokens, melody=tune, seconds=0.3)

    for model in (ours, audiotrain.load("out")):
        logits = model.lm(tokens, model.context([prompt])).transpose(1, 2)
        torch.testing.assert_close(logits, theirs["logits"], atol=1e-4, rtol=0)
        made = model.generate_tokens([prompt.text], duration=0.3, temperature=0, guidance=3, **options)
        assert torch.equal(made, theirs["greedy"])
        torch.testing.assert_close(
            torch.from_numpy(model.to_audio(made)), theirs["sound"].squeeze(1), atol=1e-4, rtol=0
        )


def test_a_musicgen_on_a_codec_trained_here_sounds_the_same_in_both_packages(cli, songs):
    from transformers import MusicgenForConditionalGeneration

    python = python_of(".venv-peers")
    data = (f"dset={songs}", "dataset.segment_duration=0.2", "valid.every_steps=0", *BRIEF)
    cli("solver=compression", *data, "seanet.n_filters=2", "rvq.bins=16", "msstftd.filters=2", "run_dir=codec")
    size = ("transformer_lm.dim=32", "transformer_lm.num_layers=1", "conditioners.description.t5.name=t5-small")
    plain = ("conditioners.beat.use=false", "conditioners.labels.names=[]", "augment.speeds=[1]")
    cli("solver=musicgen", "model=tiny", *data, *size, *plain, "compression_model_checkpoint=codec")
    ours = audiotrain.load("run")
    for format in ("audiocraft", "transformers"):
        cli("export", "run", format, "--format", format)
        assert "cc-by-nc" not in Path(format, "README.md").read_text()
        assert "codec" not in audiotrain.load(format).sources

    made = ours.generate_tokens(["calm piano"], duration=0.2, temperature=0, guidance=3)
    sound = torch.from_numpy(ours.to_audio(made))
    theirs = ask(python, "in_audiocraft.py", "audiocraft", text="calm piano", tokens=made, melody=None, seconds=0.2)
    assert torch.equal(made, theirs["greedy"])
    encodec = MusicgenForConditionalGeneration.from_pretrained("transformers").audio_encoder
    for their_sound in (theirs["sound"], encodec.decode(made[None], [None]).audio_values):
        torch.testing.assert_close(sound, their_sound.squeeze(1), atol=1e-5, rtol=0)


@torch.no_grad()
def assert_agrees_with_parler(python, ours, name, text="Good morning to you.", steps=30):
    description = "A calm voice."
    tokens = torch.randint(ours.lm.start_token + 1, (1, ours.lm.codebooks, 9), generator=torch.manual_seed(0))
    theirs = ask(python, "in_parler.py", name, text=text, description=description, tokens=tokens, steps=steps)
    context = ours.context([Prompt(text, {"description": description})])
    torch.testing.assert_close(ours.lm(tokens, context)[0].transpose(0, 1), theirs["logits"], atol=1e-4, rtol=0)
    made = ours.generate_tokens(text, description=description, temperature=0)
    # Where it is cut off, its last steps have an end in the first streams.
    frames = theirs["greedy"].shape[1] - ours.lm.codebooks
    assert frames > 5
    assert torch.equal(made[:, :frames], theirs["greedy"][:, :frames])
    torch.testing.assert_close(
        torch.from_numpy(ours.to_audio(theirs["greedy"]))[:2048], theirs["sound"][:2048], atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("lora", [0, 4])
def test_parler_tts_loads_a_fine_tune_and_computes_what_we_do(cli, recordings, lora):
    python = python_of(".venv-parler")
    cli("solver=tts", f"dset={recordings}", f"init_from={ROOT}/tests/stored/parler", f"lora.rank={lora}", *BRIEF)
    cli("export", "run", "out", "--format", "transformers")
    assert_agrees_with_parler(python, audiotrain.load("run"), "out")


def test_the_published_parler_tts_agrees_with_its_package():
    python = python_of(".venv-parler")
    name = "parler-tts/parler-tts-mini-v1"
    skip_unless_on_the_hub(name)
    assert_agrees_with_parler(python, audiotrain.load(name, device="cpu"), name)
