"""What earlier releases stored. These files are never written again."""

import shutil
from contextlib import chdir

import pytest
import torch
from helpers import ROOT, SMALL_CODEC, STEREO_MELODY, checkpoint, stored_logits, stored_round_trip, tiny_codec_command

import audiotrain
from audiotrain.models.description import FORMAT

FOLDERS = [ROOT / f"tests/stored/format_{number}" for number in range(1, FORMAT + 1)]


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
@pytest.mark.parametrize("name", ["music", "export", "voice", "lora", "adapter"])
def test_a_stored_model_opens_and_computes_what_it_did(folder, name):
    with chdir(folder):
        expected = torch.load("logits.pt", weights_only=True)[name]
        torch.testing.assert_close(stored_logits(name), expected, atol=1e-4, rtol=0)
        assert audiotrain.load(name, plugins=["mylab"]).generate("abc", seed=0).any()


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_stored_run_resumes_with_its_optimizer(train, folder):
    shutil.copytree(folder / "music", "run")
    additions = () if folder.name == "format_1" else STEREO_MELODY
    assert "resuming from step 4" in train(*SMALL_CODEC, *additions, "optim.steps=5", "datasource.allow_change=true")
    assert max(state["step"] for state in checkpoint("run")["optimizer_states"][0]["state"].values()) == 5


@pytest.mark.parametrize("name", ["run", "export"])
def test_a_stored_codec_computes_what_it_did(name):
    folder = ROOT / "tests/stored/format_3_codecs"
    expected = torch.load(folder / "expected.pt", weights_only=True)[name]
    torch.testing.assert_close(stored_round_trip(folder / name), expected, atol=1e-3, rtol=0.02)


def test_a_stored_codec_run_resumes(cli, songs):
    shutil.copytree(ROOT / "tests/stored/format_3_codecs/run", "run")
    command = tiny_codec_command("mini", songs, "run", "optim.steps=5", "datasource.allow_change=true")
    assert "resuming from step 4" in cli(*command)
