"""Write tests/stored/audiocraft_compression.pt: what AudioCraft's compression solver and its parts compute.

.venv-peers/bin/python tests/stored/make_compression.py [OUT]
"""

import sys
from pathlib import Path
from types import SimpleNamespace

import audiocraft
import torch
from audiocraft.models.builders import get_compression_model
from audiocraft.solvers import CompressionSolver, builders
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

OUT = Path(sys.argv[1] if sys.argv[1:] else Path(__file__).with_name("audiocraft_compression.pt"))
# Both programs are given these.
TINY = ["seanet.n_filters=2", "seanet.dimension=4", "seanet.ratios=[5,4,2]", "rvq.n_q=2", "rvq.bins=8"]
TINY += ["rvq.decay=0.1"]  # audiotrain raises the decay from here, so a higher value would differ in the first steps.
TINY += ["msstftd.filters=3", "msstftd.n_ffts=[128,64]", "msstftd.hop_lengths=[32,16]"]
LOSSES = {  # The name of each case's loss, and its arguments that are not the recipe's.
    "l1": ("l1", {}),
    "mel": ("mel", {}),
    "msspec": ("msspec", {}),
    "msspec with alphas": ("msspec", {"alphas": True}),
    "msspec as a sum": ("msspec", {"normalized": False, "n_mels": 20, "f_max": 9000}),
    "mrstft": ("mrstft", {}),
    "sisnr": ("sisnr", {}),
    "sisnr in spans": ("sisnr", {"segment": 0.02}),
}


def recipe(*overrides):
    with initialize_config_dir(str(Path(audiocraft.__file__).parent.parent / "config"), version_base="1.1"):
        return compose("config", ["solver=compression/encodec_musicgen_32khz", "device=cpu", *overrides])


def tones(rows, samples):
    """[rows, 1, samples] of noisy chords, each row at another level. They are stored exactly as float16."""
    phases = torch.rand(rows, 5, 1) ** 2 * torch.arange(samples)
    audio = phases.sin().mean(1, keepdim=True) + 0.1 * torch.randn(rows, 1, samples)
    return (audio * torch.linspace(0.2, 1, rows)[:, None, None]).half().float()


def copied(tensors):
    return {name: tensor.detach().clone() for name, tensor in tensors}


def gradient_of(loss, audio):
    return {"value": loss.detach(), "gradient": torch.autograd.grad(loss, audio, retain_graph=True)[0][:, 0]}


class GradientRecorder:
    """An optimizer that leaves the weights as they are, so that the order of the two players' updates is moot."""

    def __init__(self, module):
        self.module, self.zero_grad = module, module.zero_grad

    def step(self):
        self.gradients = copied((name, weight.grad) for name, weight in self.module.named_parameters())


def losses():
    target = tones(2, 1100)
    estimate = (0.7 * target + 0.3 * tones(2, 1100)).half().float().requires_grad_()
    cases = {}
    for case, (name, arguments) in LOSSES.items():
        loss = builders.get_loss(name, recipe(*(f"{name}.{key}={value}" for key, value in arguments.items())))
        cases[case] = {"name": name, "arguments": arguments, **gradient_of(loss(estimate, target), estimate)}
    return {"estimate": estimate.detach()[:, 0].half(), "target": target[:, 0].half(), "cases": cases}


def adversarial_loss(config):
    loss = builders.get_adversarial_losses(config)["msstftd"]
    loss.optimizer = GradientRecorder(loss.adversary)
    with torch.no_grad():  # Scores then fall on both sides of both hinges.
        for scale in loss.adversary.discriminators:
            for name, weight in scale.convs.named_parameters():
                weight *= 0.1 if name.endswith("bias") else 2
            scores, last = scale(tones(4, 300))[0], scale.conv_post.conv
            last.bias.copy_((last.bias - scores.mean()) / scores.std())
            last.weight_g /= scores.std()
    return loss


def discriminator(config):
    loss = adversarial_loss(config)
    estimate, target = tones(2, 300).requires_grad_(), tones(2, 300)
    own_loss = loss.train_adv(estimate, target).detach()
    adv, feat = loss(estimate, target)
    with torch.no_grad():
        scores, features = loss.adversary(estimate[1:])
        every_score = torch.cat([part.flatten() for part in scores])
    assert every_score.min() < -1 and every_score.max() > 1
    return {
        "weights": copied(loss.adversary.named_parameters()),
        "estimate": estimate.detach()[:, 0],
        "target": target[:, 0],
        "scores": scores,
        "features": features,
        "adv": gradient_of(adv, estimate),
        "feat": gradient_of(feat, estimate),
        "discriminator": {"value": own_loss, "gradients": loss.optimizer.gradients},
    }


def balancer():
    weights = {"a": 4.0, "b": 0.5}
    balancer = builders.get_balancer(weights, recipe("balancer.ema_decay=0.7", "balancer.total_norm=2").balancer)
    steps = []
    for step in range(4):
        gradients = {"a": torch.randn(3, 5) * 3**step, "b": torch.randn(3, 5) / 100}
        output = torch.zeros(3, 5, requires_grad=True)
        balancer.backward({name: (output * gradient).sum() for name, gradient in gradients.items()}, output)
        steps.append({"gradients": gradients, "balanced": output.grad})
    return {"weights": weights, "ema_decay": 0.7, "total_norm": 2.0, "steps": steps}


def solver_steps(config):
    """Two calls of the solver's own `run_step`, from given codebooks."""
    model, batches = get_compression_model(config), [tones(8, 2080), tones(8, 2080).flip(0) / 2]
    codebooks = [layer._codebook for layer in model.quantizer.vq.layers]
    with torch.no_grad():
        for name, weight in model.encoder.named_parameters():  # At first, the latents hardly depend on the audio.
            weight *= 2 if name.endswith("weight_g") else 1
        model(tones(8, 2080))  # This starts the codebooks from k-means.
        for codebook in codebooks:
            codebook.embed_avg.copy_(codebook.embed * codebook.cluster_size[:, None])
    stored = {"codec": copied(model.state_dict().items()), "audio": torch.stack(batches).half()}

    adversary, weights = adversarial_loss(config), config.losses
    shares = {"adv_msstftd": weights.adv, "feat_msstftd": weights.feat, "l1": weights.l1, "msspec": weights.msspec}
    solver = SimpleNamespace(
        cfg=config,
        device="cpu",
        is_training=True,
        rng=torch.Generator(),
        model=model,
        optimizer=GradientRecorder(model),
        adv_losses={"msstftd": adversary},
        aux_losses={name: builders.get_loss(name, config) for name in ("l1", "msspec")},
        info_losses={},
        balancer=builders.get_balancer(shares, config.balancer),
    )
    metrics = [CompressionSolver.run_step(solver, step, batch, {}) for step, batch in enumerate(batches)]
    return stored | {
        "discriminator": copied(adversary.adversary.named_parameters()),
        "metrics": [{name: value.item() for name, value in of_step.items()} for of_step in metrics],
        "codec_gradients": solver.optimizer.gradients,
        "discriminator_gradients": adversary.optimizer.gradients,
        "codes": torch.stack([codebook.embed for codebook in codebooks]),
    }


def new_codec():
    """The recipe's size, and the root mean square of each initial weight of a narrower codec."""
    narrow = get_compression_model(recipe("seanet.n_filters=8"))
    return {
        "parameters": sum(weight.numel() for weight in get_compression_model(recipe()).parameters()),
        "scales": {name: weight.square().mean().sqrt().item() for name, weight in narrow.named_parameters()},
    }


torch.manual_seed(0)
tiny = recipe(*TINY, "msstftd.win_lengths=[128,64]", "rvq.threshold_ema_dead_code=0")
sections = ("seanet", "rvq", "losses", "balancer", "adversarial", "msstftd", "optim")
published = recipe()
stored = {
    "overrides": TINY,
    "recipe": {name: OmegaConf.to_container(published[name], resolve=True) for name in sections},
    "losses": losses(),
    "discriminator": discriminator(tiny),
    "balancer": balancer(),
    "steps": solver_steps(tiny),
    "new_codec": new_codec(),
}
stored["recipe"] |= {name: published[name] for name in ("sample_rate", "channels", "autocast", "seed")}
stored["recipe"]["dataset"] = {
    name: published.dataset[name] for name in ("batch_size", "segment_duration", "sample_on_duration")
}
torch.save(stored, OUT)
