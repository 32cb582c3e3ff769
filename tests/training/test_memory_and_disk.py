import re
import shutil
from pathlib import Path

import pytest
import torch
from helpers import assert_same_weights, checkpoint, metrics, small, tone
from torch.autograd.graph import saved_tensors_hooks

import audiotrain
from audiotrain import migrate
from audiotrain.checkpoints.native import read_tensors
from audiotrain.codec.spectral import Spectral
from audiotrain.config.compose import Composition, compose_settings
from audiotrain.nn.context import Context
from audiotrain.nn.lm import LanguageModel
from audiotrain.nn.transformer import TransformerConfig
from audiotrain.training import footprint

PLAIN = ("optim.optimizer=adamw", "optim.lr=1e-3", "dataset.batch_size=8")
AUTO = (*PLAIN, "dataset.micro_batch_size=auto")


def small_memory(rows):
    return ("callbacks.memory._target_=doubles.SmallMemory", f"callbacks.memory.rows={rows}")


def test_auto_takes_the_whole_batch_where_it_fits(train):
    assert "8 segments at once" in train(*AUTO)
    train(*PLAIN, run="plain")
    assert_same_weights("plain", "run")


def test_auto_halves_until_a_pass_fits_and_trains_and_resumes_as_that_size_does(train):
    settings = (*AUTO, *small_memory(3), "transformer_lm.dropout=0.1")
    assert "2 segments at once" in train(*settings, "trainer.max_steps=2")
    train(*settings)
    train(*settings, "dataset.micro_batch_size=2", run="given")
    assert_same_weights("given", "run")
    assert metrics("run", "valid/ce")[-1] == metrics("given", "valid/ce")[-1]


@pytest.mark.slow
def test_ranks_take_the_smallest_micro_batch_that_any_has_found(train):
    printed = train(*AUTO, *small_memory(1), "trainer.devices=2")
    assert "1 segment at once" in printed
    assert "deprecated" not in printed
    train(*PLAIN, run="plain")
    assert_same_weights("plain", "run", tolerance=1e-5)


def test_auto_says_what_to_do_where_not_one_segment_fits(train):
    assert "transformer_lm.checkpointing=true" in train(*AUTO, *small_memory(0), code=2)


def test_auto_starts_from_what_the_devices_memory_holds(songs, monkeypatch):
    job = audiotrain.build(**small(songs, dataset__batch_size=8))
    room_for_two = job.footprint.on_device(2, 50) / footprint.USABLE_SHARE["cpu"] + 100
    monkeypatch.setattr(footprint, "memory_of", lambda device: room_for_two)
    job = audiotrain.build(**small(songs, dataset__batch_size=8, dataset__micro_batch_size="auto"))
    assert job.datamodule.batches.rows == 2


@pytest.mark.parametrize("size", ["medium", "large"])
def test_auto_is_the_default_of_new_large_runs_and_not_of_old_ones(size):
    assert compose_settings([f"model={size}"]).dataset.micro_batch_size == "auto"
    assert (
        Composition([f"model={size}"]).with_defaults(migrate.stored_defaults({})).settings.dataset.micro_batch_size == 1
    )


@pytest.mark.parametrize("speech", [False, True])
def test_the_activations_that_are_worked_out_are_near_those_that_a_pass_keeps(speech):
    lm = LanguageModel(TransformerConfig(128, 6, 2, rotary=speech, progress=speech), 2, 16, True)
    lm.requires_grad_()
    kept = {}

    def kept_bytes(rows):
        kept.clear()
        context = Context(torch.zeros(rows, 4, 128), torch.ones(rows, 4, dtype=torch.bool), None, torch.ones(rows))
        with torch.autocast("cpu", torch.bfloat16), saved_tensors_hooks(keep, lambda tensor: tensor):
            lm.loss(torch.zeros(rows, 2, 300, dtype=torch.long), context)
        return sum(storage.nbytes() for storage in kept.values())

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    assert footprint.activation_bytes(lm, 300, footprint.HALF) == pytest.approx(kept_bytes(2) - kept_bytes(1), rel=0.1)


@pytest.mark.slow
def test_the_cache_is_built_in_smaller_batches_where_memory_runs_out(train, monkeypatch):
    train("cache.path=roomy", run="roomy_run")
    encode = Spectral.encode

    def encode_one_row(codec, audio):
        if len(audio) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return encode(codec, audio)

    monkeypatch.setattr(Spectral, "encode", encode_one_row)
    assert "less is encoded at a time" in train("cache.path=tight")
    assert_same_weights("roomy_run", "run")


def test_a_codec_that_fits_nothing_ends_in_advice(train, monkeypatch):
    monkeypatch.setattr(Spectral, "encode", lambda codec, audio: torch.empty(1 << 50))
    assert "trainer.accelerator=cpu" in train("cache.path=tight", code=2)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0), ("float32", 2e-3)])
def test_a_bfloat16_base_trains_as_a_float32_one_and_is_stored_exactly(songs, trained, dtype, tolerance):
    settings = [f"dset={songs}", "solver=musicgen/mini", f"init_from={trained}", "lora.rank=2", "optim.steps=4"]
    settings += ["dataset.segment_duration=1", "generate.every_steps=2", "optim.optimizer=adamw"]
    settings += [f"autocast_dtype={dtype}", "schedule.cosine.warmup=20"]
    audiotrain.train(overrides=[*settings, "run_dir=wide", "lora.base_dtype=float32"])
    audiotrain.train(overrides=[*settings, "run_dir=narrow", "trainer.max_steps=2", "lora.base_dtype=bfloat16"])
    job = audiotrain.build(overrides=[*settings, "run_dir=narrow", "lora.base_dtype=bfloat16"])
    job.train()

    assert job.model.lm.transformer.blocks[0].up.weight.dtype == torch.bfloat16
    assert_same_weights("wide", "narrow", tolerance)
    bases = [read_tensors(Path(run, "base.safetensors")) for run in ("wide", "narrow")]
    torch.testing.assert_close(*bases, atol=0, rtol=0)
    assert audiotrain.load("narrow").generate("a flute", duration=0.2).any()


@pytest.mark.parametrize(
    "settings", [{}, {"optim__optimizer": "dadam", "optim__lr": 1}, {"optim__ema__use": "false"}], ids=str
)
def test_a_checkpoint_is_as_large_as_was_stated(songs, settings):
    job = audiotrain.build(**small(songs, transformer_lm__dim=256, **settings))
    job.train()
    assert job.footprint.checkpoint() == pytest.approx(job.folder.checkpoint(4).stat().st_size, rel=0.03)


@pytest.fixture
def free_disk(monkeypatch):
    def leave(free):
        monkeypatch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(free, 0, free))

    return leave


@pytest.mark.slow
def test_a_run_whose_checkpoints_cannot_fit_is_refused_before_anything_is_encoded(train, free_disk):
    assert "a checkpoint, and up to" in train(run="measured")
    size = Path("measured/checkpoints/step_000004.ckpt").stat().st_size
    free_disk(2.5 * size)
    often = ("checkpoint.every_steps=1", "cache.path=cache")
    assert "lower checkpoint.keep_last" in train(*often, code=2)
    assert not list(Path("cache").glob("*/tokens"))
    assert "may come to fill" in train(*often, "checkpoint.keep_last=1")
    train(*often, "checkpoint.check_disk=false", run="unchecked")


@pytest.mark.slow
def test_a_resumed_run_needs_room_only_for_what_it_adds(train, free_disk):
    settings = ("checkpoint.every_steps=1", "optim.steps=8")
    train(*settings, "trainer.max_steps=4")
    free_disk(1.5 * Path("run/checkpoints/step_000004.ckpt").stat().st_size)
    train(*settings)
    assert checkpoint("run")["global_step"] == 8


def test_the_disk_estimate_counts_the_best_checkpoint_that_each_addition_of_recordings_keeps(train, songs):
    shutil.copytree(songs, "songs")
    settings = ("checkpoint.keep_last=1", "datasource.allow_change=true", "checkpoint.every_minutes=5")

    def room_for_checkpoints(steps):
        printed = train(*settings, f"optim.steps={steps}", dset="songs")
        return float(re.search(r"a checkpoint, and up to ([\d.]+) MB", printed)[1])

    first = room_for_checkpoints(2)
    tone("songs/new.wav")
    assert room_for_checkpoints(4) == pytest.approx(first * 4 / 3, rel=0.1)
    assert len(list(Path("run/checkpoints").iterdir())) == 2
    assert room_for_checkpoints(6) == pytest.approx(first * 4 / 3, rel=0.1)
