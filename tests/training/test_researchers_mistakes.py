"""A slip in a researcher's own class is named, and never changes an experiment silently."""

import mylab
import pytest
import torch
from helpers import metrics, small

import audiotrain


class SameLosses(audiotrain.Solver):
    def compute_losses(self, batch):
        return super().compute_losses(batch)


class OwnLoss(audiotrain.Solver):
    def compute_losses(self, batch):
        return {"own": self.model(batch).cross_entropy()}


class BareTensor(audiotrain.Solver):
    def compute_losses(self, batch):
        return self.model(batch).cross_entropy()


class MisspeltOverride(audiotrain.Solver):
    def compute_loss(self, batch):
        return {}


class Detached(audiotrain.Loss):
    def forward(self, output, batch):
        return output.cross_entropy().detach()


class NoSuper(Detached):
    def __init__(self):
        self.scale = 2


class HeadsLast(audiotrain.nn.Attention):
    def attend(self, queries, keys, values, mask):
        return super().attend(queries, keys, values, mask).transpose(1, 2)


@pytest.fixture
def fit(songs):
    def run(targets, run_dir="run"):
        paths = [f"{key}._target_={cls.__module__}.{cls.__name__}" for key, cls in targets.items()]
        return audiotrain.train(overrides=small(songs, run_dir, optim__steps=1)["overrides"] + paths)

    return run


def test_a_masked_models_validation_loss_does_not_depend_on_the_solver(fit):
    fit({"model": mylab.Masked}, "stock")
    fit({"model": mylab.Masked, "solver": SameLosses}, "own")
    torch.testing.assert_close(metrics("own", "valid/ce"), metrics("stock", "valid/ce"))


@pytest.mark.parametrize(
    ("targets", "words"),
    [
        ({"solver": OwnLoss, "losses.z": mylab.ZLoss}, "losses.z is set, but OwnLoss does not compute it"),
        ({"solver": BareTensor}, "compute_losses must return a dict"),
        ({"losses.z": NoSuper}, r"NoSuper.__init__ must call super"),
        ({"model.attention": HeadsLast}, r"HeadsLast.attend must return \[B, heads, T, head_dim\]"),
    ],
)
def test_a_class_that_cannot_do_what_was_configured_is_refused(fit, targets, words):
    with pytest.raises(audiotrain.UserError, match=words):
        fit(targets)


def test_a_misspelt_override_and_a_loss_without_a_gradient_get_warnings(fit, capsys):
    fit({"solver": MisspeltOverride, "losses.z": Detached})
    warnings = capsys.readouterr().err
    assert "compute_loss overrides no method, so audiotrain never calls it. Did you mean compute_losses?" in warnings
    assert "the loss z has no gradient" in warnings
    assert "the loss ce" not in warnings


@pytest.mark.parametrize(
    ("overrides", "suggestion"),
    [
        (["model.attention._target_=mylab.Gatted"], "Did you mean Gated?"),
        (["+loss.z._target_=mylab.ZLoss"], "The nearest is losses.z._target_"),
        (["losses.z._target_=mylab.ZLoss", "losses.z.wieght=2"], "Did you mean losses.z.weight?"),
    ],
)
def test_a_typo_gets_the_right_suggestion(train, overrides, suggestion):
    assert suggestion in train(*overrides, code=2)
