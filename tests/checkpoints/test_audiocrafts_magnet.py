"""AudioCraft's MAGNeT exports, with random weights. They need T5, so these tests are slow."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from helpers import ROOT

import audiotrain
from audiotrain.nn.conditioners import Prompt

pytestmark = pytest.mark.slow

STORED = ROOT / "tests/stored"


@pytest.fixture
def export():
    shutil.copytree(STORED / "audiocraft_magnet", "export")
    shutil.copy(STORED / "audiocraft/compression_state_dict.bin", "export")
    return Path("export")


@pytest.mark.parametrize("made", ["earlier", "now"])
@torch.no_grad()
def test_every_stage_gives_audiocrafts_logits_and_tokens(export, made):
    if made == "now":
        if not (ROOT / ".venv-peers/.ready").exists():
            pytest.skip(".venv-peers is not installed")
        subprocess.run([ROOT / ".venv-peers/bin/python", STORED / "make_magnet.py", export], check=True)
    model, expected = audiotrain.load(export), torch.load(export / "expected.pt", weights_only=True)
    lm, context = model.lm, model.context([Prompt("calm piano")])
    assert (lm.span_len, lm.subcodes_context, model.window) == (2, 3, 50)
    for stage in torch.arange(4)[:, None]:
        logits = lm.stream_logits(lm.stage_states(expected["tokens"], stage, context), stage)
        torch.testing.assert_close(logits, expected["logits"][:, stage.item()], atol=1e-4, rtol=0)
    lm.decoding_steps = [1]
    assert torch.equal(model.generate_tokens(["calm piano"], duration=0.48, temperature=0), expected["greedy"])


def test_init_from_keeps_its_weights_and_its_masking(cli, songs, export):
    brief = ("dataset.segment_duration=0.4", "dataset.batch_size=2", "optim.steps=2", "lora.rank=2")
    cli("solver=magnet", f"dset={songs}", f"init_from={export}", "run_dir=run", *brief)
    base, tuned = (audiotrain.load(name).lm for name in (export, "run"))
    assert (tuned.span_len, tuned.subcodes_context) == (2, 3)
    assert torch.equal(tuned.heads.weight, base.heads.weight)
    assert not torch.equal(tuned.transformer.blocks[0].up.weight, base.transformer.blocks[0].up.weight)


def test_a_magnet_that_computes_otherwise_is_refused(cli, export):
    package = torch.load(export / "state_dict.bin", weights_only=True)
    package["xp.cfg"] = package["xp.cfg"].replace("causal: false", "causal: true")
    torch.save(package, export / "state_dict.bin")
    assert "transformer_lm.causal=True" in cli("generate", export, "--out", "a.wav", code=2)
