"""A GPU that is there and cannot be used. A script stands in for nvidia-smi."""

import os
from pathlib import Path

import pytest
import torch

from audiotrain.utils import console
from audiotrain.utils.devices import check_device_works, unused_gpu
from audiotrain.utils.errors import UserError

CARD = "echo 'NVIDIA GeForce RTX 3090, 470.82.01'"


@pytest.fixture
def nvidia_smi(monkeypatch):
    def install(script):
        path = Path("bin/nvidia-smi").absolute()
        path.parent.mkdir()
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        monkeypatch.setenv("PATH", f"{path.parent}{os.pathsep}{os.environ['PATH']}")

    console.warn_once.cache_clear()
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    return install


@pytest.mark.slow
def test_a_cpu_build_beside_a_gpu_is_said_in_training_and_refused_where_the_gpu_is_asked_for(nvidia_smi, train):
    nvidia_smi(CARD)
    assert "RTX 3090" not in train(run="chosen")
    assert "RTX 3090 is not used, because torch" in train("trainer.accelerator=auto")
    assert "Install a CUDA build" in train("trainer.accelerator=cuda", run="refused", code=2)


def test_generating_says_it_too(nvidia_smi, cli, trained):
    nvidia_smi(CARD)
    assert "Install a CUDA build" in cli("generate", trained, "--out", "a.wav")
    assert "Install a CUDA build" in cli("generate", trained, "--out", "a.wav", "--device", "cuda", code=2)


@pytest.mark.slow
def test_the_doctor_fails_a_job_that_would_leave_the_gpu_idle(nvidia_smi, cli):
    nvidia_smi(CARD)
    printed = cli("doctor", "solver=musicgen/mini", "dset=demo", "transformer_lm.dim=100000", code=2)
    assert "FAILED   devices" in printed
    assert printed.count("Install a CUDA build") == 1


def test_an_old_driver_is_named(nvidia_smi, monkeypatch):
    nvidia_smi(CARD)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    assert "under the driver 470.82.01. Update the driver" in unused_gpu()


def test_a_driver_that_does_not_answer_is_quoted(nvidia_smi):
    nvidia_smi("echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18")
    assert "version mismatch" in unused_gpu()


def test_a_gpu_that_is_hidden_on_purpose_is_skipped(nvidia_smi, monkeypatch):
    nvidia_smi(CARD)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert unused_gpu() is None


def test_a_driver_without_a_gpu_is_skipped(nvidia_smi):
    nvidia_smi("echo 'No devices were found'; exit 6")
    assert unused_gpu() is None


def test_an_apple_gpu_is_named_with_the_way_to_try_it(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert "doctor trainer.accelerator=mps" in unused_gpu()


def test_a_device_that_computes_nothing_is_refused():
    with pytest.raises(UserError, match="cannot run on meta"):
        check_device_works(torch.device("meta"))
