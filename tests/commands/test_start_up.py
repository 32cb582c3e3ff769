"""What a command leaves unimported or unread, so that it starts soon."""

import gc
import shutil
import subprocess
import sys

import psutil
import pytest
import torch

import audiotrain
from audiotrain.checkpoints import loading


@pytest.mark.slow
@pytest.mark.parametrize("use", ["from torchmetrics.audio import SignalNoiseRatio", "torchmetrics.SumMetric"])
def test_lightning_is_imported_without_most_of_torchmetrics_which_then_works_as_ever(use):
    code = f"""
import sys
from audiotrain.utils.importing import import_lightning
import_lightning()
assert not {{"scipy.signal", "transformers"}} & sys.modules.keys()
import torch, torchmetrics
{use}
from lightning.pytorch.core.module import Metric
mean = torchmetrics.MeanMetric()
assert isinstance(mean, Metric) and mean(torch.tensor([1.0, 3.0])) == 2
assert torchmetrics.functional.mean_absolute_error(torch.ones(1), torch.zeros(1)) == 1
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_a_voice_speaks_without_importing_a_compiler_or_a_signal_library():
    code = """
import sys
from pathlib import Path
import audiotrain
voice = Path(audiotrain.__file__).parent / "weights/base_voice"
audiotrain.run("generate", voice, "--text", "Hello there.", "--out", "a.wav")
sys.exit(sorted({"torch._dynamo", "sympy", "scipy.signal", "numba", "lightning"} & sys.modules.keys()) or 0)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_loaded_export_outlives_its_file_unless_it_is_mapped(trained, monkeypatch):
    monkeypatch.setattr(loading, "MIN_MAPPED_BYTES", 0)
    file = audiotrain.export(trained, "export").path / "model.safetensors"
    copied, mapped = (audiotrain.load("export", mmap=mmap).lm.heads.weight for mmap in (False, True))
    before = copied.clone()
    assert torch.equal(mapped, before)
    with open(file, "r+b") as overwritten:
        overwritten.write(bytes(file.stat().st_size))
    assert torch.equal(copied, before)
    assert not mapped.any()


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS does not list mappings")
def test_no_file_stays_mapped_under_a_loaded_model(encodec_folder):
    shutil.copytree(encodec_folder, "own_copy")
    codec = audiotrain.load_codec("own_copy")
    gc.collect()
    assert codec.codebooks == 4
    assert not [mapped.path for mapped in psutil.Process().memory_maps() if "own_copy" in mapped.path]
