"""A run of each model family, and two label tables, as release 10f4733 stored them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import ROOT, checkpoint

import audiotrain

STORED = ROOT / "tests/stored/release_10f4733_families"
RUNS = json.loads((STORED / "runs.json").read_text())
EXPECTED = torch.load(STORED / "expected.pt", weights_only=True)
ROUNDING = 2e-4  # Between processors. One wrong batch or learning rate moves weights by over 1e-3.


@pytest.fixture(autouse=True)
def users_folder(own_folder):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_and_ends_where_the_release_did(cli, name):
    assert "resuming from step 3" in cli(*RUNS[name])
    torch.testing.assert_close(checkpoint(name, 6)["ema"], EXPECTED["weights"][name], atol=ROUNDING, rtol=0)


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("suffix", ["", "_export"])
def test_a_checkpoint_and_its_export_give_the_tokens_that_they_gave(name, suffix):
    options = {"melody": "songs/5.flac"} if name in ("melody", "prefix", "lora") else {}
    model = audiotrain.load(name + suffix, checkpoint=None if suffix else "last")
    assert torch.equal(model.generate_tokens("a flute", temperature=0, **options), EXPECTED["tokens"][name])


def test_labelling_again_keeps_the_correction_in_a_stored_table(cli):
    cli("label", "songs", "music_labels", "--task", "music")
    assert "a corrected caption" in Path("music_labels/metadata.csv").read_text(encoding="utf-8")


def test_a_stored_speech_table_gives_its_clips_with_their_corrections():
    clips = audiotrain.check("speech_labels", solver="tts/mini").clips
    assert [clip.text for clip in clips][:2] == ["The weather is cold, today!", "Please close the door."]
    assert len(clips) == 5
