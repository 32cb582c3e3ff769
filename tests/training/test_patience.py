from helpers import assert_same_weights, checkpoint, metrics

import audiotrain

# At this rate the model learns its seven clips by heart within the run.
OVERFITS = ("optim.steps=400", "optim.lr=5e-2", "valid.every_steps=5", "optim.patience=3")


def test_a_run_that_overfits_stops_keeps_its_best_step_and_stays_stopped(train):
    assert "without a new best" in train(*OVERFITS)
    best_step, _ = min(metrics("run", "valid/ce"), key=lambda row: row[1])
    assert checkpoint("run")["global_step"] == best_step + 3 * 5 < 400
    assert audiotrain.load("run").origin["step"] == best_step
    again = train(*OVERFITS)
    assert "raise optim.patience" in again
    assert "generate run --text" in again

    train(*OVERFITS, f"trainer.max_steps={best_step + 5}", run="halves")
    train(*OVERFITS, run="halves")
    assert_same_weights("run", "halves")

    train(*OVERFITS, "optim.patience=4")
    assert checkpoint("run")["global_step"] > best_step + 3 * 5


def test_patience_with_no_validation_clips_says_so(train):
    assert "optim.patience has no effect" in train("optim.patience=2", "datasource.valid_fraction=0")
