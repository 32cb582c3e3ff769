"""The solver under Lightning's own Trainer, and Lightning's own callbacks under ours."""

from pathlib import Path

import pytest
import torch
from helpers import assert_same_weights, checkpoint, metrics, small
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

import audiotrain

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore:.*LeafSpec")
QUIET = {"enable_progress_bar": False, "enable_model_summary": False}
BARE = {**QUIET, "logger": False, "enable_checkpointing": False}
# No validation improves by this much, so the count starts at the first.
NEVER_BETTER = {"monitor": "valid/ce", "min_delta": 10, "patience": 2}


class Hooks(Callback):
    def __init__(self):
        self.calls = []

    def on_validation_start(self, trainer, module):
        self.calls.append(("start", trainer.global_step))

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        assert not module.training
        self.calls.append(("batch", float(outputs["ce"])))

    def on_validation_end(self, trainer, module):
        self.calls.append(("end", float(trainer.callback_metrics["valid/ce"])))


class Logs(Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if trainer.global_step == 2:
            module.log("mine", 2 * outputs["ce"])


class Counts(Callback):
    batches = 0

    def on_train_batch_end(self, *_):
        self.batches += 1

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]


def test_a_bare_trainer_learns_validates_and_logs(songs):
    job = audiotrain.build(**small(songs, optim__lr=1e-2))
    trainer = Trainer(max_steps=40, log_every_n_steps=1, logger=CSVLogger("logs"), **QUIET)
    trainer.fit(job.solver, datamodule=job.datamodule)
    assert trainer.global_step == 40
    assert trainer.callback_metrics["train/ce"] < 3.0 < trainer.callback_metrics["valid/ce"] + 1
    assert "train/ce,valid/ce" in Path("logs/lightning_logs/version_0/metrics.csv").read_text()
    assert not Path("run").exists()
    saved = audiotrain.load(trainer.checkpoint_callback.best_model_path)
    assert torch.equal(saved.lm.heads.weight, job.model.lm.heads.weight)


def test_a_trainer_with_our_callbacks_makes_the_same_run_as_train(songs):
    settings = {"optim__steps": 5, "valid__every_steps": 2, "dataset__micro_batch_size": 2}
    audiotrain.train(**small(songs, "ours", **settings))
    job = audiotrain.build(**small(songs, **settings))
    Trainer(max_steps=5, callbacks=job.callbacks, **BARE).fit(job.solver, datamodule=job.datamodule)
    assert_same_weights("ours", "run")
    assert metrics("run", "valid/ce") == metrics("ours", "valid/ce")
    assert audiotrain.Run("run").config["optim"]["steps"] == 5


def test_a_trainer_never_starts_a_saved_run_again_and_carries_on_from_its_checkpoint(songs):
    audiotrain.train(**small(songs, "whole"))
    audiotrain.train(**small(songs, trainer__max_steps=2))
    job = audiotrain.build(**small(songs))
    with pytest.raises(audiotrain.UserError, match=r"ckpt_path=job\.checkpoint"):
        Trainer(max_steps=4, callbacks=job.callbacks, **BARE).fit(job.solver, datamodule=job.datamodule)
    assert checkpoint("run")["global_step"] == job.step == 2
    trainer = Trainer(max_steps=4, callbacks=job.callbacks, **BARE)
    trainer.fit(job.solver, datamodule=job.datamodule, ckpt_path=job.checkpoint)
    assert_same_weights("whole", "run")


def test_epochs_go_on_to_new_batches(songs):
    by_steps, by_epochs = (audiotrain.build(**small(songs, optim__updates_per_epoch=2)) for _ in range(2))
    Trainer(max_steps=6, **BARE).fit(by_steps.solver, datamodule=by_steps.datamodule)
    Trainer(max_epochs=3, **BARE).fit(by_epochs.solver, datamodule=by_epochs.datamodule)
    torch.testing.assert_close(by_epochs.model.state_dict(), by_steps.model.state_dict(), atol=0, rtol=0)


def test_a_trainers_own_precision_clipping_and_validation_work(songs):
    job = audiotrain.build(**small(songs))
    options = {"precision": "bf16-mixed", "gradient_clip_val": 1.0, "accumulate_grad_batches": 2}
    trainer = Trainer(max_steps=2, **options, **BARE)
    trainer.fit(job.solver, datamodule=job.datamodule)
    after_fit = float(trainer.callback_metrics["valid/ce"])
    assert trainer.validate(job.solver, job.datamodule, verbose=False) == [{"valid/ce": after_fit}]


def test_stock_callbacks_work_under_a_trainer_of_ones_own(songs):
    job = audiotrain.build(**small(songs, optim__steps=50))
    best, rates = ModelCheckpoint("kept", monitor="valid/ce"), LearningRateMonitor()
    callbacks = [*job.callbacks, EarlyStopping(**NEVER_BETTER), best, rates]
    trainer = Trainer(max_steps=50, val_check_interval=3, log_every_n_steps=1, callbacks=callbacks, **QUIET)
    trainer.fit(job.solver, datamodule=job.datamodule)
    assert trainer.global_step == checkpoint("run")["global_step"] == 9
    assert best.best_model_score == min(loss for _, loss in metrics("run", "valid/ce"))
    assert rates.lrs["lr-Muon/pg1"][1:] == [rate for _, rate in metrics("run", "lr")]


def test_validation_hooks_fire_with_the_logged_loss(songs):
    hooks = Hooks()
    audiotrain.train(
        **small(songs, optim__steps=5, valid__every_steps=2, dataset__micro_batch_size=2), callbacks=[hooks]
    )
    assert [step for name, step in hooks.calls if name == "start"] == [2, 4, 5]
    assert [loss for name, loss in hooks.calls if name == "end"] == [loss for _, loss in metrics("run", "valid/ce")]
    assert [name for name, _ in hooks.calls[:3]] == ["start", "batch", "end"]


def test_what_a_callback_logs_is_in_the_runs_metrics_once(songs):
    audiotrain.train(**small(songs), callbacks=[Logs()])
    assert metrics("run", "mine") == [(2, pytest.approx(2 * dict(metrics("run", "train/ce"))[2]))]


def test_a_callbacks_state_is_saved_up_to_date_and_resumed(songs):
    audiotrain.train(**small(songs, trainer__max_steps=2), callbacks=[Counts()])
    counts = Counts()
    audiotrain.train(**small(songs), callbacks=[counts])
    assert counts.batches == 4


def test_stock_callbacks_work_from_python(songs):
    best, rates = ModelCheckpoint("kept", monitor="valid/ce"), LearningRateMonitor()
    callbacks = [EarlyStopping(**NEVER_BETTER), best, rates]
    run = audiotrain.train(**small(songs, optim__steps=50, valid__every_steps=2), callbacks=callbacks)
    assert run.step == 6
    used = [row["lr"] for row in run.metrics]
    assert rates.lrs["lr-Muon/pg1"] == [used[0], *used]  # It also looks as the epoch starts.
    kept = torch.load(best.best_model_path, weights_only=True)
    assert kept["global_step"] == 6
    for part in ("state_dict", "ema"):  # Neither is in the other's place.
        torch.testing.assert_close(kept[part], checkpoint("run")[part], atol=0, rtol=0)


def test_stock_callbacks_work_by_target_and_early_stopping_resumes_its_count(train):
    stock = "lightning.pytorch.callbacks"
    settings = (
        *("optim.steps=50", "valid.every_steps=2"),
        f"callbacks.stop={{_target_:{stock}.EarlyStopping,monitor:valid/ce,min_delta:10,patience:2}}",
        f"callbacks.best={{_target_:{stock}.ModelCheckpoint,monitor:valid/ce,dirpath:kept}}",
        f"callbacks.rates._target_={stock}.LearningRateMonitor",
    )
    train(*settings, "trainer.max_steps=4")
    train(*settings)
    assert checkpoint("run")["global_step"] == 6
    assert dict(metrics("run", "lr-Muon/pg1")) == pytest.approx(dict(metrics("run", "lr")))
    assert audiotrain.load(next(Path("kept").glob("*step=6.ckpt"))).origin["step"] == 6


@pytest.mark.parametrize("kind", [EarlyStopping, ModelCheckpoint])
def test_a_metric_that_is_not_logged_is_refused_with_those_that_are(songs, kind):
    with pytest.raises(audiotrain.UserError, match="valid/ce"):
        audiotrain.train(**small(songs), callbacks=[kind(monitor="val_loss")])


def test_a_callback_that_watches_validation_is_told_when_there_is_none(train):
    stop = "callbacks.stop={_target_:lightning.pytorch.callbacks.EarlyStopping,monitor:valid/ce}"
    assert "EarlyStopping has no effect" in train(stop, "datasource.valid_fraction=0")


class Stops(Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.global_step == 3


def test_a_run_that_a_callback_stops_says_so_and_logs_its_last_step(songs, capsys):
    run = audiotrain.train(**small(songs, logging__every_steps=100), callbacks=[Stops()])
    assert run.step == run.metrics[-1]["step"] == 3
    assert "Stopped early, at step 3 of 4." in capsys.readouterr().out
