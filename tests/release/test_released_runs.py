"""The runs, caches and exports of release 88bb2c5. `tests/stored/make_release.py` wrote them, with that release."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import RELEASE, checkpoint

import audiotrain

RUNS = json.loads((RELEASE / "runs.json").read_text())
EXPECTED = torch.load(RELEASE / "expected.pt", weights_only=True)
ROUNDING = 2e-4  # Between processors. One wrong batch or rate moves weights by over 1e-3.


@pytest.fixture(autouse=True)
def users_folder(own_folder):
    shutil.copytree(RELEASE, ".", dirs_exist_ok=True)


@pytest.fixture
def plain_sampling(monkeypatch):
    """The expected tokens were sampled without the rule against held notes."""
    monkeypatch.setattr("audiotrain.models.music.HELD_SECONDS", 0)


def encoded():
    files = [*Path("cache").glob("v1/tokens/*/*.data"), *Path("cache").glob("v1/codecs/*.data")]
    return {path: path.stat().st_size for path in files}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_on_its_cache_and_ends_where_the_release_did(cli, name):
    before = encoded()
    printed = cli(*RUNS[name])
    assert "resuming from step 3" in printed
    assert [line.split()[1] for line in printed.splitlines() if " changed " in line] in ([], ["trainer.max_steps:"])
    assert encoded() == before != {}
    torch.testing.assert_close(checkpoint(name, 6)["ema"], EXPECTED["weights"][name], atol=ROUNDING, rtol=0)


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("suffix", ["", "_export"])
def test_runs_exports_and_adapters_give_the_same_tokens(name, suffix, plain_sampling):
    tokens = audiotrain.load(name + suffix).generate_tokens("abc", seed=0)
    assert torch.equal(tokens, EXPECTED["tokens"][name])


def test_a_run_is_evaluated_reported_and_exported_with_nothing_encoded_again(cli, plain_sampling):
    before = encoded()
    assert "copied from training" in cli("evaluate", "music", "--scorer", "none")
    cli("report", "music")
    cli("export", "lora", "merged")
    assert encoded() == before
    assert "perplexity" in Path("music/report.html").read_text()
    assert torch.equal(audiotrain.load("merged").generate_tokens("abc", seed=0), EXPECTED["tokens"]["lora"])
