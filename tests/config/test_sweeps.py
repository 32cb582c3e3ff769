import os
import signal
from pathlib import Path

import pytest
import yaml
from helpers import SMALLEST, finish, launch, metrics, train_command, wait_for

from audiotrain.config.compose import compose_settings
from audiotrain.config.sweeps import plan_sweep
from audiotrain.utils.errors import UserError


@pytest.mark.slow
def test_a_sweep_on_two_devices_gives_each_job_its_own_folder_and_compares_them(cli, songs):
    printed = cli(*train_command(songs, "sweep", "trainer.devices=2", "optim.lr=0.001,0.002"), "--multirun")
    assert metrics("sweep/optim.lr-0.001", "lr")[1] == (2, 0.001)
    assert metrics("sweep/optim.lr-0.002", "lr")[1] == (2, 0.002)
    comparison = printed.rpartition("Done in")[2].partition("\n\n")[2]
    assert "optim.lr-0.001" in comparison


def test_a_sweep_checks_every_job_before_it_starts_one(cli):
    assert "batch_size=0" in cli("-m", *SMALLEST, "dset=demo", "dataset.batch_size=2,0", code=2)
    assert not Path("runs").exists()


def test_hydras_keys_name_a_sweeps_folders():
    folders = ["hydra.sweep.dir=out/${now:%f}", "hydra.sweep.subdir=${hydra.job.num}_${hydra.job.override_dirname}"]
    sweep = plan_sweep([*folders, "hydra.run.dir=single", "seed=range(2)"])
    assert [job.folder for job in sweep.jobs] == [f"{sweep.folder}/0_seed=0", f"{sweep.folder}/1_seed=1"]
    assert compose_settings(sweep.jobs[1].overrides).as_dict() == sweep.jobs[1].composition.settings.as_dict()


def test_a_key_that_only_names_the_jobs_folders_is_still_read_within_each_job():
    job = plan_sweep(["+tag=a", "hydra.sweep.subdir=${tag}", "seed=${hydra:job.num}"]).jobs[0]
    settings = compose_settings(job.overrides)
    assert (Path(settings.run_dir).name, settings.seed) == ("a", 0)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["hydra.sweep.subdir=same"], "would share"),
        (["hydra.sweep.dir=a", "run_dir=b"], "Set only one"),
        (["hydra/launcher=basic,joblib"], "Give one value"),
    ],
)
def test_a_sweep_whose_folders_or_launcher_are_unclear_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        plan_sweep(["seed=1,2", *overrides])


def test_a_sweep_for_slurm_composes(cli):
    printed = cli("-m", "seed=1,2", "hydra/launcher=submitit_slurm", "hydra.launcher.partition=gpu", "--cfg", "hydra")
    assert [job["hydra"]["launcher"]["partition"] for job in yaml.safe_load_all(printed)] == ["gpu", "gpu"]


@pytest.mark.parametrize("launcher", [["joblib", "hydra.launcher.n_jobs=2"], ["submitit_local"]], ids=lambda x: x[0])
@pytest.mark.slow
def test_a_launcher_runs_the_other_jobs_when_one_fails(cli, songs, launcher):
    command = train_command(songs, "it's, a sweep", "sample_rate=8000,32000", f"hydra/launcher={launcher[0]}")
    printed = cli("-m", *command, *launcher[1:], code=2)
    assert "sample_rate-8000 failed with exit code 2" in printed
    assert metrics("it's, a sweep/sample_rate-32000", "lr")[-1][0] == 4


@pytest.mark.slow
def test_ctrl_c_lets_a_launchers_jobs_save_and_starts_no_more(songs):
    launcher = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
    command = train_command(songs, "sweep", "optim.steps=100000", "seed=1,2,3", *launcher)
    process = launch("-m", *command, start_new_session=True)
    started = [Path(f"sweep/seed-{seed}/metrics.jsonl") for seed in (1, 2)]
    wait_for(lambda: all(path.exists() and path.stat().st_size for path in started), process)
    os.killpg(process.pid, signal.SIGINT)
    assert finish(process, code=130).count("Stopped by SIGINT") == 2
    assert sorted(os.listdir("sweep")) == ["seed-1", "seed-2"]
