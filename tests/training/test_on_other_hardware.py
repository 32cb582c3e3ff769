"""What only differs on GPUs and clusters, as far as CPU ranks and tensors without data can show it."""

import os
import pickle
from pathlib import Path

import lightning
import pytest
import torch
from helpers import checkpoint, finish, launch, metrics, small, train_command
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader

import audiotrain
from audiotrain import audio
from audiotrain.nn.cpu_step import CpuStep
from audiotrain.training import host
from audiotrain.training.trainer import ddp_strategy

PLAIN = ("optim.optimizer=adamw", "optim.lr=1e-3")


@pytest.mark.slow
def test_slurms_only_task_starts_the_other_ranks_itself(train, monkeypatch):
    slurm = {"NTASKS": "1", "NTASKS_PER_NODE": "1", "NNODES": "1", "JOB_ID": "77", "JOB_NAME": "train"}
    slurm |= {"PROCID": "0", "LOCALID": "0", "NODEID": "0"}
    train(*PLAIN, run="one")
    for name, value in slurm.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert "2 x cpu with DDP" in train(*PLAIN, "trainer.devices=2")
    assert dict(metrics("run", "train/ce")) == pytest.approx(dict(metrics("one", "train/ce")), abs=1e-4)


def test_a_batch_script_that_forgot_srun_is_told_from_a_task_that_srun_started(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    assert host.may_lack_srun()
    monkeypatch.setenv("SLURM_STEP_ID", "0")
    assert not host.may_lack_srun()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["ddp", "ddp_find_unused_parameters_true"])
def test_ddp_takes_our_options_without_a_warning_and_sends_no_buffers(name):
    strategy = ddp_strategy(name, "cpu")
    strategy.parallel_devices = [torch.device("cpu")]
    torch.distributed.init_process_group("gloo", f"file://{Path('meeting').absolute()}", rank=0, world_size=1)
    try:
        wrapped = strategy._setup_model(torch.nn.BatchNorm1d(2))
    finally:
        torch.distributed.destroy_process_group()
    assert not wrapped.will_sync_module_buffers()
    assert wrapped.gradient_as_bucket_view
    assert wrapped.find_unused_parameters == name.endswith("true")


@pytest.mark.parametrize(("has_nccl", "backend"), [(True, None), (False, "gloo")])
def test_gpus_without_nccl_meet_over_gloo(monkeypatch, has_nccl, backend):
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: has_nccl)
    assert ddp_strategy("ddp", "cuda").process_group_backend == backend


@pytest.mark.slow
def test_fsdp_gathers_in_bfloat16_and_follows_one_device(train_voice):
    settings = (*PLAIN, "autocast_dtype=bfloat16", "generate.every_steps=4", "logging.log_tensorboard=true")
    sharded = ("trainer.devices=2", "fsdp.use=true", "callbacks.gathering._target_=doubles.ReportsGathering")
    printed = train_voice(*settings, *sharded)
    assert "gathered in torch.bfloat16" in printed
    assert "gathered in torch.float32" not in printed
    train_voice(*settings, run="one")
    for name in ("train/ce", "valid/ce", "grad_norm"):
        assert dict(metrics("run", name)) == pytest.approx(dict(metrics("one", name)), rel=0.02)
    assert {tensor.dtype for tensor in checkpoint("run")["ema"].values()} == {torch.float32}


@pytest.mark.slow
def test_a_bfloat16_base_is_sharded_too(songs, trained):
    settings = [f"dset={songs}", "solver=musicgen/mini", f"init_from={trained}", "lora.rank=2", "optim.steps=3", *PLAIN]
    settings += ["dataset.segment_duration=1", "lora.base_dtype=bfloat16", "autocast_dtype=bfloat16"]
    audiotrain.train(overrides=[*settings, "run_dir=run", "trainer.devices=2", "fsdp.use=true"])
    audiotrain.train(overrides=[*settings, "run_dir=one"])
    assert dict(metrics("run", "train/ce")) == pytest.approx(dict(metrics("one", "train/ce")), rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(("optimizer", "dtype"), [("adamw", "float32"), ("muon", "bfloat16")])
def test_a_float16_run_resumes_in_another_precision_with_its_step_counts_on_the_device(songs, train, optimizer, dtype):
    job = audiotrain.build(**small(songs, optim__optimizer=optimizer))
    float16 = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64))
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_steps=2, callbacks=job.callbacks, accelerator="cpu", **quiet)
    trainer.strategy.precision_plugin = float16
    trainer.fit(job.solver, datamodule=job.datamodule)
    stored = checkpoint("run")["optimizer_states"][0]
    assert not stored["param_groups"][0]["fused"]

    # A fused step needs them beside the weights. Here the meta device stands for the GPU.
    resumed = audiotrain.build(**small(songs, optim__optimizer=optimizer)).solver.to("meta")
    resumed.trainer = lightning.Trainer(accelerator="cpu", **quiet)
    fused = resumed.configure_optimizers()
    fused.load_state_dict(stored)
    assert all(group["fused"] for group in fused.param_groups)
    assert {state["step"].device.type for state in fused.state.values()} == {"meta"}

    assert "resuming from step 2" in train(f"optim.optimizer={optimizer}", f"autocast_dtype={dtype}")
    assert len(metrics("run", "train/ce")) == 4


def test_samples_in_training_take_the_fast_step_and_training_does_not(songs, monkeypatch):
    built = []
    monkeypatch.setattr(CpuStep, "__init__", lambda *args, init=CpuStep.__init__: built.append(init(*args)))
    job = audiotrain.build(**small(songs, generate__every_steps=2))
    job.train()
    assert len(built) == 2
    assert not job.model.lm.fast


def test_a_loras_samples_are_those_of_the_model_that_is_loaded(songs, trained):
    settings = [f"dset={songs}", "solver=musicgen/mini", f"init_from={trained}", "lora.rank=2", "optim.steps=3"]
    job = audiotrain.build(overrides=[*settings, "dataset.segment_duration=1", "optim.lr=0.3", "optim.ema.use=false"])
    loaded = job.train().load()
    job.model.eval().lm.fast = True
    options = {"duration": 0.5, "temperature": 0}
    assert torch.equal(job.model.generate_tokens("a flute", **options), loaded.generate_tokens("a flute", **options))


class Unreadable(torch.utils.data.Dataset):
    def __getitem__(self, item):
        try:
            audio.read("missing.wav", 8000)
        except audio.AudioError as error:
            return error


def test_an_audio_error_leaves_a_loader_worker_whole():
    (error,) = DataLoader(Unreadable(), batch_size=None, sampler=[0], num_workers=1, timeout=120)
    assert isinstance(error, audio.AudioError)
    assert "missing.wav" in str(error)
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


@pytest.mark.slow
def test_a_resumed_run_carries_on_its_wandb_run_and_a_branch_does_not(songs):
    variables = os.environ | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": os.getcwd()}

    def ids_after(run, *overrides):
        finish(launch(*train_command(songs, run, "logger=wandb", *overrides), env=variables))
        return [folder.name.rpartition("-")[2] for folder in Path(run, "wandb").glob("offline-run-*")]

    (first,) = ids_after("run", "trainer.max_steps=2")
    assert ids_after("run", "trainer.max_steps=3") == [first, first]
    assert ids_after("branch", "resume_from=run") != [first]
