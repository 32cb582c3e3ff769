"""The compression solver and its parts, against AudioCraft's results from tests/stored/make_compression.py."""

import re

import pytest
import torch
from helpers import ROOT
from lightning.pytorch import Callback

import audiotrain
from audiotrain.checkpoints.audiocraft import CODEC_NAMES, CONV_NAMES, TRANSPOSED_CONV_NAMES
from audiotrain.checkpoints.conversion import WEIGHT_NORM_NAMES, inverse, renamed
from audiotrain.config import targets
from audiotrain.config.compose import compose_settings
from audiotrain.config.keys import flatten
from audiotrain.plugins.compression.discriminator import DilatedConv, MultiScaleDiscriminator
from audiotrain.plugins.compression.losses import Balancer

RECIPE = "solver=compression/encodec_musicgen_32khz"
THEIRS = torch.load(ROOT / "tests/stored/audiocraft_compression.pt", weights_only=True)


def assert_close(ours, theirs, name="", tolerance=1e-4):
    """Relative to the whole tensor's norm, since gradients are of any size."""
    assert ours.shape == theirs.shape, name
    assert (ours - theirs).norm() <= tolerance * theirs.norm(), name


def as_our_codec(tensors):
    names = inverse(CODEC_NAMES | CONV_NAMES) | inverse(TRANSPOSED_CONV_NAMES)
    return {renamed(name, names): tensor for name, tensor in tensors.items()}


def as_our_discriminator(tensors):
    names = {"discriminators.": "scales.", ".convs.": ".layers.", ".conv_post.": ".scores.", ".conv.": "."}
    return {renamed(name, names | inverse(WEIGHT_NORM_NAMES)): tensor for name, tensor in tensors.items()}


@pytest.fixture(scope="module")
def recipe():
    return compose_settings([RECIPE])


def new_codec(recipe, **seanet):
    node = {name: value for name, value in recipe.model.items() if name not in ("block", "attention")}
    return targets.build("model", node | {"seanet": node["seanet"] | seanet}).model


def test_the_recipe_has_audiocrafts_values(recipe):
    ours = {key.removesuffix(".weight"): value for key, value in flatten(recipe.as_dict()).items()}
    theirs = flatten(THEIRS["recipe"])
    theirs["msstftd.negative_slope"] = theirs["msstftd.activation_params.negative_slope"]
    differences = {key: (ours[key], theirs[key]) for key in ours.keys() & theirs.keys() if ours[key] != theirs[key]}
    assert len(ours.keys() & theirs.keys()) > 40
    assert differences == {
        "optim.optimizer": ("adamw", "adam"),  # The same, without weight decay.
        "optim.max_norm": (None, 0),
        "optim.ema.device": ("auto", "cpu"),
    }
    assert (recipe.schedule.cosine.warmup, recipe.schedule.cosine.lr_min_ratio) == (0, 1)


@pytest.mark.parametrize("case", THEIRS["losses"]["cases"])
def test_a_loss_and_its_gradient_are_audiocrafts(recipe, case):
    theirs = THEIRS["losses"]["cases"][case]
    node = {"_target_": recipe.losses[theirs["name"]]["_target_"], **theirs["arguments"]}
    loss = targets.build("loss", node | ({} if theirs["name"] in ("l1", "mrstft") else {"sample_rate": 32000}))
    estimate = THEIRS["losses"]["estimate"].float().requires_grad_()
    value = loss(estimate, THEIRS["losses"]["target"].float())
    assert value.item() == pytest.approx(theirs["value"].item(), rel=1e-4)
    assert_close(torch.autograd.grad(value, estimate)[0], theirs["gradient"], tolerance=1e-3)


@pytest.fixture(scope="module")
def discriminator():
    discriminator = MultiScaleDiscriminator([128, 64], [32, 16], filters=3, negative_slope=0.3)
    discriminator.load_state_dict(as_our_discriminator(THEIRS["discriminator"]["weights"]))
    return discriminator


def test_the_discriminators_scores_and_features_are_audiocrafts(discriminator):
    theirs = THEIRS["discriminator"]
    for scale, scores, features in zip(discriminator.scales, theirs["scores"], theirs["features"], strict=True):
        our_scores, our_features = scale(theirs["estimate"][1:])
        for ours, expected in zip([our_scores, *our_features], [scores, *features], strict=True):
            assert_close(ours, expected, tolerance=1e-5)


def test_the_adversarial_losses_and_their_gradients_are_audiocrafts(discriminator):
    theirs = THEIRS["discriminator"]
    judgement = discriminator(theirs["estimate"], theirs["target"], ["adv", "feat"], learns=True)
    for name in ("adv", "feat", "discriminator"):
        assert_close(judgement.losses[name], theirs[name]["value"], name)
    for name in ("adv", "feat"):
        assert_close(judgement.audio_gradients[name], theirs[name]["gradient"], name)
    expected = as_our_discriminator(theirs["discriminator"]["gradients"])
    for (name, _), gradient in zip(discriminator.named_parameters(), judgement.weight_gradients, strict=True):
        assert_close(gradient, expected[name], name)


@pytest.mark.parametrize("frames", [1, 8, 11])
def test_the_cpus_dilated_convolution_is_torchs_own(frames):
    layer, x = DilatedConv(filters=3, dilation=4), torch.randn(2, 3, frames, 9)
    assert_close(layer(x), torch.nn.Conv2d.forward(layer, x), tolerance=1e-5)


def test_the_balancer_follows_audiocrafts_over_several_steps():
    theirs = THEIRS["balancer"]
    weights = theirs["weights"]
    balancer = Balancer(list(weights), theirs["total_norm"], theirs["ema_decay"])
    for step in theirs["steps"]:
        balanced = balancer(step["gradients"], weights, rows=3)
        balancer.end_step(lambda sums: sums)
        assert_close(sum(weights[name] * balanced[name] for name in weights), step["balanced"], tolerance=1e-5)


class SameStepsAsAudioCraft(Callback):
    """Gives each step AudioCraft's audio and weights, and keeps the losses and the last gradients."""

    def __init__(self):
        self.losses = []

    def on_train_batch_start(self, trainer, solver, batch, batch_idx):
        theirs = THEIRS["steps"]
        batch.audio.copy_(theirs["audio"][batch_idx])
        weights = as_our_codec(theirs["codec"])
        if batch_idx == 0:
            solver.codebooks.usage.copy_(torch.stack([size for name, size in weights.items() if "cluster_" in name]))
        else:
            weights = solver.model.model.state_dict() | {n: w for n, w in weights.items() if "quantizer" not in n}
        solver.model.model.load_state_dict(weights)
        solver.discriminator.load_state_dict(as_our_discriminator(theirs["discriminator"]))

    def on_before_optimizer_step(self, trainer, solver, optimizer):
        self.losses.append(solver.last_losses)
        self.gradients = {name: weight.grad.clone() for name, weight in solver.named_parameters()}

    def on_train_batch_end(self, trainer, solver, *_):
        self.codes = solver.model.code_vectors()


@pytest.fixture(scope="module")
def two_steps(songs, tmp_path_factory, shared_cache):
    overrides = [RECIPE, f"dset={songs}", f"run_dir={tmp_path_factory.mktemp('parity') / 'run'}", *THEIRS["overrides"]]
    overrides += ["dataset.batch_size=8", "dataset.segment_duration=0.065", "rvq.dead_code_share=0", "optim.steps=2"]
    overrides += ["valid.every_steps=0", "generate.every_steps=0", "logging.log_tensorboard=false"]
    steps = SameStepsAsAudioCraft()
    audiotrain.train(overrides=[*overrides, "trainer.accelerator=cpu"], callbacks=[steps])
    return steps


def test_whole_steps_have_audiocrafts_losses(two_steps):
    names = {"commitment": "penalty", "discriminator": "d_loss"} | {n: n for n in ("adv", "feat", "l1", "msspec")}
    for ours, theirs in zip(two_steps.losses, THEIRS["steps"]["metrics"], strict=True):
        for our_name, their_name in names.items():
            assert ours[f"train/{our_name}"] == pytest.approx(theirs[their_name], rel=1e-4), our_name


def test_a_whole_step_has_audiocrafts_gradients(two_steps):
    theirs = THEIRS["steps"]
    expected = flatten(
        {
            "model.model": as_our_codec(theirs["codec_gradients"]),
            "discriminator": as_our_discriminator(theirs["discriminator_gradients"]),
        }
    )
    assert two_steps.gradients.keys() == expected.keys()
    for layer in {re.sub(r"\.(parametrizations.*|bias)$", "", name) for name in expected}:
        # A layer counts as a whole, because the direction of a weight with a single input has no gradient.
        names = [name for name in expected if f"{name}.".startswith(f"{layer}.")]
        ours, wanted = (torch.cat([side[n].flatten() for n in names]) for side in (two_steps.gradients, expected))
        assert_close(ours, wanted, layer, tolerance=1e-3)


def test_the_codes_move_as_audiocrafts_do_while_none_is_dead(two_steps):
    start = torch.stack([codes for name, codes in THEIRS["steps"]["codec"].items() if name.endswith(".embed")])
    assert_close(two_steps.codes - start, THEIRS["steps"]["codes"] - start, tolerance=1e-3)


def test_a_new_codec_has_audiocrafts_size(recipe):
    with torch.device("meta"):
        weights = new_codec(recipe).parameters()
    assert sum(weight.numel() for weight in weights) == THEIRS["new_codec"]["parameters"]


def test_a_new_codecs_weights_have_audiocrafts_scale(recipe):
    torch.manual_seed(0)
    theirs = as_our_codec(THEIRS["new_codec"]["scales"])
    weights = {
        name: weight for name, weight in new_codec(recipe, n_filters=8).named_parameters() if weight.numel() > 15
    }
    scales = {name: weight.square().mean().sqrt().item() for name, weight in weights.items()}
    assert scales == pytest.approx({name: theirs[name] for name in scales}, rel=0.35)
