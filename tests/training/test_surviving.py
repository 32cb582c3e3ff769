"""Kills, signals, hangs, FSDP and launchers."""

import multiprocessing
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, assert_same_weights, checkpoint, finish, launch, metrics, train_command, wait_for

import audiotrain
from audiotrain.commands.main import main
from audiotrain.data import cache
from audiotrain.utils.cache_store import RECORD

pytestmark = pytest.mark.slow
HARD = (
    *("optim.steps=12", "transformer_lm.dropout=0.1", "dataset.micro_batch_size=1", "dataset.num_workers=1"),
    *("checkpoint.every_steps=2", "valid.every_steps=3", "generate.every_steps=4", "optim.ema.updates=3"),
)
SIGNALLER = "callbacks.signaller._target_=signalled.AtTheMoment"
SMALL_PARTS = "callbacks.signaller._target_=signalled.SmallCacheParts"
PLAIN = ("optim.optimizer=adamw", "optim.lr=1e-3", "optim.steps=6", "valid.every_steps=3", "optim.max_norm=0.3")


def started(*command, **variables):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    return subprocess.Popen(list(map(str, command)), env=os.environ | variables, **options)


def signalled(moment, *arguments):
    """The exit code of a command that signals itself at a moment. It is forked, which spares it importing torch."""

    def command():
        os.setsid()
        os.environ["MOMENT"] = moment
        sys.exit(main([*map(str, arguments), SIGNALLER]))

    process = multiprocessing.get_context("fork").Process(target=command)
    process.start()
    process.join(200)  # Until it, and the loader workers that it has forked, have ended.
    if process.is_alive():
        os.killpg(process.pid, signal.SIGKILL)
        pytest.fail("The command hung.")
    return process.exitcode


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def assert_same_losses(run, other):
    for name in ("train/ce", "valid/ce", "grad_norm"):
        assert dict(metrics(run, name)) == pytest.approx(dict(metrics(other, name)), abs=1e-4)


@pytest.mark.parametrize(
    ("ranks", "moments"),
    [
        (1, ["cache 3 0", "step 11 0", "validation 1 0", "sampling 1 0", "save 2 0"]),
        (2, ["cache 2 0", "step 7 1", "save 2 0"]),
    ],
)
def test_kill_9_at_any_moment_ends_on_the_same_weights(cli, songs, ranks, moments, monkeypatch):
    monkeypatch.setattr(cache, "BATCH_SECONDS", dict(cache.BATCH_SECONDS))  # SMALL_PARTS changes it.

    def command(run):
        return train_command(songs, run, *HARD, f"trainer.devices={ranks}", f"cache.path={run}-cache")

    cli(*command("whole"), SMALL_PARTS)
    for moment in moments:
        assert signalled(f"{moment} SIGKILL", *command("run")) != 0
    assert "resuming from step" in cli(*command("run"), SMALL_PARTS)
    assert_same_weights("whole", "run")
    for name in ("train/ce", "valid/ce"):
        assert metrics("run", name) == metrics("whole", name)
    assert not list(Path("run").rglob("*.partial"))


def test_ctrl_c_saves_and_says_how_to_continue(songs):
    process = launch(*train_command(songs, "run", "optim.steps=9999", "dataset.num_workers=1"), start_new_session=True)
    wait_for(lambda: Path("run/metrics.jsonl").exists() and Path("run/metrics.jsonl").read_text(), process)
    os.killpg(process.pid, signal.SIGINT)  # As a terminal does: to the loader's workers too.
    assert "The same command continues" in finish(process, code=130)
    assert [path.name for path in Path("run/checkpoints").iterdir()] == [f"step_{metrics('run', 'lr')[-1][0]:06}.ckpt"]


def test_sigterm_to_one_rank_saves_on_all_and_the_run_resumes_on_one(train, songs, capfd):
    assert signalled("step 3 1 SIGTERM", *train_command(songs, "run", *PLAIN, "trainer.devices=2")) == 143
    assert "Stopped by SIGTERM" in capfd.readouterr().out
    assert checkpoint("run")["global_step"] == 3
    train(*PLAIN)
    train(*PLAIN, run="whole")
    assert_same_losses("run", "whole")


def test_a_hung_rank_ends_the_whole_job_with_stacks(songs, capfd):
    command = train_command(songs, "run", "trainer.devices=2", "deadlock.use=true", "deadlock.timeout=4")
    assert signalled("step 3 1 SIGSTOP", *command) == 1
    printed = capfd.readouterr().err
    assert "Timeout" in printed
    assert "most recent call first" in printed


@pytest.mark.parametrize(
    "more", [(), ("optim.optimizer=muon", "optim.ema.device=cpu", "transformer_lm.checkpointing=true")], ids=str
)
def test_fsdp_equals_one_device_and_a_run_moves_between_them(cli, train, more, recwarn):
    settings = (*PLAIN, *more, "dataset.batch_size=5", "dataset.micro_batch_size=2", "generate.every_steps=2")
    train(*settings, run="whole")
    train(*settings, "trainer.max_steps=2")
    printed = train(*settings, "trainer.max_steps=5", "trainer.devices=2", "fsdp.use=true")
    assert "2 x cpu with FSDP" in printed
    assert "Warning" not in printed
    assert not [warning for warning in recwarn if warning.category is UserWarning]
    assert Path("run/samples/step_000004/0001.wav").exists()
    cli("export", "run", "export")
    assert torch.equal(audiotrain.load("export").lm.heads.weight, checkpoint("run")["ema"]["lm.heads.weight"])
    train(*settings)
    for name in ("train/ce", "grad_norm"):
        assert dict(metrics("run", name)) == pytest.approx(dict(metrics("whole", name)), abs=1e-4)
    assert dict(metrics("run", "valid/ce"))[3] == pytest.approx(dict(metrics("whole", "valid/ce"))[3], abs=1e-4)
    assert_same_weights("whole", "run", tolerance=1e-5)


def test_a_lora_of_musicgen_under_fsdp_equals_one_device(cli, songs, musicgen_folder):
    settings = (f"dset={songs}", f"init_from={musicgen_folder}", "lora.rank=2", "logging.every_steps=1", *PLAIN)
    settings += ("dataset.segment_duration=0.4", "dataset.batch_size=3")
    cli(*settings, "run_dir=whole")
    cli(*settings, "run_dir=run", "trainer.devices=2", "fsdp.use=true")
    assert_same_losses("run", "whole")
    assert_same_weights("whole", "run", tolerance=1e-4)


def test_two_torchrun_nodes_share_the_cache_build_and_equal_one_device(train, songs):
    launcher = (sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1")
    launcher += ("--master-addr=127.0.0.1", f"--master-port={free_port()}")
    command = ("-m", "audiotrain", *train_command(songs, "run", *PLAIN, "cache.path=cache", SMALL_PARTS))
    nodes = [started(*launcher, f"--node-rank={n}", *command) for n in (0, 1)]
    assert "2 x cpu with DDP" in "".join(map(finish, nodes))
    sizes = [index.stat().st_size // RECORD.itemsize for index in Path("cache").glob("v1/tokens/*/*.index")]
    assert len(sizes) >= 3  # A share of the training clips for each rank, and the validation clip.
    assert sum(sizes) == 7 * 3 + 1
    train(*PLAIN, run="whole")
    assert_same_losses("run", "whole")


def test_the_sbatch_example_requeues_when_slurm_signals_its_ranks(songs):
    Path("bin").mkdir()
    Path("bin/scontrol").write_text('#!/bin/sh\necho "$@" > requeued\n')
    Path("bin/srun").write_text(
        '#!/bin/bash\nshift\nfor n in 0 1; do SLURM_PROCID=$n SLURM_LOCALID=$n "$@" & pids+=($!); done\n'
        'echo "${pids[@]}" > pids\nwait "${pids[1]}"\nwait "${pids[0]}"\n'
    )
    for script in Path("bin").iterdir():
        script.chmod(0o755)
    slurm = {
        "NTASKS": "2",
        "NTASKS_PER_NODE": "2",
        "NNODES": "1",
        "NODEID": "0",
        "JOB_ID": "77",
        "JOB_NAME": "audiotrain",
    }
    variables = {f"SLURM_{name}": value for name, value in slurm.items()}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    variables["PATH"] = os.pathsep.join(
        [str(Path("bin").absolute()), os.path.dirname(sys.executable), os.environ["PATH"]]
    )
    job = started(
        "bash", ROOT / "egs/slurm/train.sbatch", *train_command(songs, "run", "optim.steps=9999"), **variables
    )
    wait_for(lambda: Path("run/metrics.jsonl").exists() and Path("run/metrics.jsonl").read_text(), job)
    for pid in Path("pids").read_text().split():
        os.kill(int(pid), signal.SIGUSR1)
    printed = finish(job, code=138)
    assert "2 x cpu with DDP" in printed
    assert Path("requeued").read_text() == "requeue 77\n"
    assert checkpoint("run")["global_step"] == metrics("run", "train/ce")[-1][0]
