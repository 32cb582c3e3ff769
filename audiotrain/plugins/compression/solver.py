"""The solver of `solver=compression`.

The codec and the discriminator share one optimizer and one backward pass. Each loss's gradient is worked out first, and
is then attached to the loss's value, so accumulation, DDP, clipping and logging are those of any other solver.
"""

import inspect
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from audiotrain import Clip, Codec, Solver, TrainableCodec, UserError, load_codec
from audiotrain.codec.base import check_codec
from audiotrain.codec.spectral import summed_codes
from audiotrain.config import CONF, targets
from audiotrain.config.checks import DEFAULT_CODEC_CHECKPOINT
from audiotrain.config.files import options_of
from audiotrain.config.keys import as_list, is_within
from audiotrain.config.settings import Config
from audiotrain.data.batches import AudioBatch
from audiotrain.plugins.compression import settings
from audiotrain.plugins.compression.discriminator import MultiScaleDiscriminator
from audiotrain.plugins.compression.losses import Balancer
from audiotrain.plugins.compression.quantizer import CodebookLearner
from audiotrain.utils import registry
from audiotrain.utils.errors import listing, suggest

DECODER_ONLY = "'freeze=[encoder,quantizer]'"
FREEZABLE = ("encoder", "quantizer")
ADVERSARIAL_LOSSES = ("adv", "feat")
AUDIO_LOSS_KEYS = ("losses", "balancer", "adversarial", "msstftd")
ARCHITECTURE_KEYS = ("model", "seanet", "rvq.bins")
# The built-in configs put these beside model._target_. A codec of the user's own is given those that it takes.
OFFERED_ARGUMENTS = ("block", "attention", "sample_rate", "seanet", "codebooks", "codebook_size", "dimensions", "width")
# AudioCraft sums the balanced gradients of a device's rows, and averages the commitment loss over them. This is the
# number of rows in its recipe, so the two keep that recipe's proportion with any batch and on any devices.
RECIPE_ROWS = 8
ENCODE_TOLERANCE = 0.05  # Rounding may settle a near tie in another way.
LONGEST_WINDOW = 2048  # Of the built-in losses, in samples.


class CompressionSolver(Solver):
    """Trains a `TrainableCodec`, or fine-tunes the decoder of any codec that names its `decoder_weights`."""

    reads_keys = ("init_from", "freeze", "losses")

    def __init__(self, rvq: Any = None, balancer: Any = None, adversarial: Any = None, msstftd: Any = None) -> None:
        """Each argument is the config's section of that name."""
        super().__init__()
        self.rvq = settings.Rvq.read("rvq", rvq)
        self.balancing = settings.Balancing.read("balancer", balancer)
        self.adversarial = settings.Adversarial.read("adversarial", adversarial)
        self.msstftd = settings.Discriminator.read("msstftd", msstftd)
        if len(self.msstftd.n_ffts) != len(self.msstftd.hop_lengths):
            raise UserError("msstftd.hop_lengths needs one hop for each of msstftd.n_ffts.")

    # Building

    def build_model(self, config: Config, clips: Sequence[Clip]) -> Codec:
        frozen = _frozen_parts(config)
        codec = self._starting_codec(config)
        if "sample_rate" in config.named_keys and config.sample_rate not in (None, codec.sample_rate):
            raise UserError(f"sample_rate={config.sample_rate} is not the codec's {codec.sample_rate}. Leave it out.")
        _unfreeze(codec, frozen, config)
        self.sample_rate = codec.sample_rate
        self.trains_encoder, self.trains_codebooks = (part not in frozen for part in FREEZABLE)
        self.codebooks = CodebookLearner(codec.codebooks, codec.codebook_size, self.rvq.decay, self.rvq.dead_code_share)

        self.predicts_audio = not isinstance(codec, TrainableCodec) or codec.predicts_audio
        if not self.predicts_audio:
            _refuse_named(
                config, AUDIO_LOSS_KEYS, f"The {codec.kind} codec learns from its spectrograms' squared error"
            )
        self.losses, weights = _audio_losses(config, codec) if self.predicts_audio else (nn.ModuleDict(), {})
        self.loss_weights = weights | {"commitment": self.rvq.commitment_weight}
        self.balancer = Balancer(list(weights), self.balancing.total_norm, self.balancing.ema_decay)
        self.discriminator = None
        if any(map(weights.get, ADVERSARIAL_LOSSES)):
            size = self.msstftd
            self.discriminator = MultiScaleDiscriminator(
                size.n_ffts, size.hop_lengths, size.filters, size.negative_slope
            )
        # A spectral loss alone makes a trained decoder's upsampling layers buzz, so they wait for the discriminator.
        self._guarded = _upsampling_weights(codec) if config.init_from else []
        for weight in self._guarded:
            weight.requires_grad_(self.discriminator is not None)
        codec.train()
        shortest = max(LONGEST_WINDOW, *self.msstftd.n_ffts) / codec.sample_rate
        if config.dataset.segment_duration < shortest:
            raise UserError(f"dataset.segment_duration must be at least {shortest:.3f} s, the losses' longest window.")
        return codec

    def _starting_codec(self, config: Config) -> Codec:
        if config.codec.get("checkpoint") != DEFAULT_CODEC_CHECKPOINT:
            raise UserError(
                "codec= and compression_model_checkpoint choose the frozen codec of a language model. This solver "
                "trains a codec: leave them out, or name one to fine-tune, as in init_from=kyutai/mimi."
            )
        plugins = [*as_list(config.plugins), targets.class_named_by("model", config.model["_target_"])]
        plugins = [plugin for plugin in plugins if isinstance(plugin, str | type)]
        if self.resume:
            return load_codec(self.resume.path, weights="raw", plugins=plugins)
        if config.init_from:
            _refuse_named(config, ARCHITECTURE_KEYS, "init_from decides the codec's size")
            if config.init_from in options_of("codec", [CONF]) and not os.path.exists(config.init_from):
                raise UserError(
                    f"init_from={config.init_from} names an option of codec=, and init_from takes weights. Give a run, "
                    "a folder, or a name on the hub such as kyutai/mimi. spectral and vocoder have nothing to train."
                )
            codec = load_codec(config.init_from, self.rvq.n_q, step=config.from_checkpoint, plugins=plugins)
            if "codec" in codec.sources:  # Some licences ask that a change be stated.
                codec.sources["fine-tuned codec"] = codec.sources["codec"]
            return codec

        takes = inspect.signature(targets.resolve("model", config.model["_target_"])).parameters
        node = {name: value for name, value in config.model.items() if name in takes or name not in OFFERED_ARGUMENTS}
        codec = targets.build("model", node)
        if not isinstance(codec, TrainableCodec):
            raise UserError(
                f"model._target_={node['_target_']} cannot work: it must make an audiotrain.TrainableCodec."
            )
        if registry.kind_of("codec", type(codec)) not in registry.BUILT_IN["codec"]:
            check_codec(codec)
        return codec

    def on_train_start(self) -> None:
        """A new codec's codebooks start from k-means on the first step's audio."""
        if self.global_step or self.config.init_from:
            return
        batch = self.data.whole_batch(0).to(self.device)
        audio, is_real = self._rows_of(batch)
        with torch.no_grad():
            parts = audio.split(self.data.batches.rows)
            latents = torch.cat([self.model.to_latents(self.model.features(part)) for part in parts])
            codes = self.codebooks.initial_codes(latents[is_real[:, :: self.model.hop]], self.rvq.kmeans_iters)
            self.model.set_code_vectors(codes)
            if self.model.kind not in registry.BUILT_IN["codec"]:
                self._check_encode(parts[0], latents[: len(parts[0])], codes)

    def _check_encode(self, audio: Tensor, latents: Tensor, codes: Tensor) -> None:
        """The decoder learns from this solver's quantiser, and will later be given the tokens of the codec's own."""
        expected, _ = self.codebooks(latents, codes, None)
        given = summed_codes(self.model.encode(audio), codes)
        if (given - expected).norm() > ENCODE_TOLERANCE * expected.norm():
            raise UserError(
                f"{type(self.model).__name__}.encode gives other tokens than training does. Each codebook must take "
                "the code nearest to what the codebooks before it have left of to_latents."
            )

    # A step

    def compute_losses(self, batch: AudioBatch) -> dict[str, Tensor]:
        audio, is_real = self._rows_of(batch)
        estimate, target, losses = self._reconstruct(audio, is_real)
        with torch.autocast(self.device.type, enabled=False):
            if not self.predicts_audio:
                losses["features"] = F.mse_loss(estimate.float(), target)
            elif self.training:
                rows = len(batch.clips) * batch.audio.shape[1]
                losses |= self._balanced_losses(estimate.float() * is_real, target, rows)
            else:
                losses |= {name: loss(estimate.float() * is_real, target) for name, loss in self.losses.items()}
        real_samples = batch.lengths.sum() * batch.audio.shape[1]
        return {name: mean * real_samples for name, mean in losses.items()}

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        def sum_over_ranks(values: Tensor) -> Any:
            return self.trainer.strategy.reduce(values, reduce_op="sum")

        if self.global_step < self.adversarial.warmup:
            for weight in self._guarded:
                weight.grad = None
        self.balancer.end_step(sum_over_ranks)
        if self.trains_codebooks:
            age = None if self.config.init_from else self.global_step
            self.model.set_code_vectors(self.codebooks.updated_codes(self.model.code_vectors(), sum_over_ranks, age))

    def _rows_of(self, batch: AudioBatch) -> tuple[Tensor, Tensor]:
        """The audio as [B, T * hop], with a row for each channel, and where in that it is real."""
        padding = (0, -batch.audio.shape[2] % self.model.hop)
        return F.pad(batch.audio.flatten(0, 1), padding), F.pad(
            batch.mask.expand_as(batch.audio).flatten(0, 1), padding
        )

    def _reconstruct(self, audio: Tensor, is_real: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """The decoder's output, what that should be, and any commitment loss. Only the networks run under autocast."""
        codec = self.model
        if not isinstance(codec, TrainableCodec):
            with torch.autocast(self.device.type, enabled=False):
                tokens = codec.encode(audio)
            return codec.decode(tokens), audio, {}

        with torch.autocast(self.device.type, enabled=False):
            target = codec.features(audio)
        latents = codec.to_latents(target).float()
        with torch.autocast(self.device.type, enabled=False):
            to_learn = is_real[:, :: codec.hop] if self.training and self.trains_codebooks else None
            quantised, commitment = self.codebooks(latents, codec.code_vectors(), to_learn)
        losses = {"commitment": commitment} if self.training and self.trains_encoder else {}
        return codec.from_latents(quantised), target, losses

    def _balanced_losses(self, estimate: Tensor, target: Tensor, rows: int) -> dict[str, Tensor]:
        """Each loss that has a weight, with its true value and its balanced gradient."""
        judged = estimate.detach().requires_grad_()
        means = {name: loss(judged, target) for name, loss in self.losses.items() if self.loss_weights[name]}
        gradients = {name: torch.autograd.grad(mean, judged)[0] for name, mean in means.items()}
        losses = {}
        if self.discriminator:
            is_warm = self.global_step >= self.adversarial.warmup
            names = [name for name in ADVERSARIAL_LOSSES if is_warm and self.loss_weights.get(name)]
            learns = self.global_step % self.adversarial.every == 0
            judgement = self.discriminator(estimate, target, names, learns)
            means |= judgement.losses
            gradients |= judgement.audio_gradients
            if learns:
                weights = list(self.discriminator.parameters())
                losses["discriminator"] = _with_gradients(means["discriminator"], weights, judgement.weight_gradients)

        if self.balancing.balance_grads and gradients:
            # A mean's gradient shrinks with the number of rows, and the balancer's averages must not.
            of_sums = {name: gradient * len(estimate) for name, gradient in gradients.items()}
            balanced = self.balancer(of_sums, self.loss_weights, rows)
            gradients = {name: gradient * RECIPE_ROWS / len(estimate) for name, gradient in balanced.items()}
        return {name: _with_gradients(means[name], [estimate], [gradients[name]]) for name in gradients} | losses


def _with_gradients(value: Tensor, inputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> Tensor:
    """A scalar that equals `value`, and whose backward pass gives these inputs these gradients."""
    linear = torch.stack([(one * gradient).sum() for one, gradient in zip(inputs, gradients, strict=True)]).sum()
    return value.detach() + (linear - linear.detach())


def _refuse_named(config: Config, sections: Sequence[str], reason: str) -> None:
    named = [key for key in config.named_keys if is_within(key, *sections)]
    if named:
        raise UserError(f"{reason}, so leave out {listing(named)}.")


def _frozen_parts(config: Config) -> list[str]:
    if config.lora.rank:
        raise UserError(
            f"LoRA does not apply to a codec. Leave lora.rank out. To train only the decoder, add {DECODER_ONLY}."
        )
    frozen = as_list(config.freeze)
    for part in frozen:
        if part not in FREEZABLE:
            raise UserError(f"freeze has {part}. A codec can freeze only two parts, as in {DECODER_ONLY}.")
    if frozen and not config.init_from:
        raise UserError("freeze would keep a new codec's random weights. Name a trained codec with init_from.")
    return frozen


def _unfreeze(codec: Codec, frozen: Sequence[str], config: Config) -> None:
    weights = dict(codec.named_parameters())
    if not any(name.startswith(codec.decoder_weights) for name in weights):
        raise UserError(
            f"The {codec.kind} codec of {config.init_from} has no decoder weights to train. "
            "Train a new codec with solver=compression/mini, without init_from."
        )
    if not isinstance(codec, TrainableCodec) and set(frozen) != set(FREEZABLE):
        raise UserError(f"Only the decoder of the {codec.kind} codec can be trained. Add {DECODER_ONLY}.")
    for name, weight in weights.items():
        weight.requires_grad_(name.startswith(codec.decoder_weights) or "encoder" not in frozen)


def _upsampling_weights(codec: Codec) -> list[nn.Parameter]:
    """The decoder's weights after its `frame_decoder_weights`. There are none if the codec does not name those."""
    decoder = {name: weight for name, weight in codec.named_parameters() if name.startswith(codec.decoder_weights)}
    early = codec.frame_decoder_weights or codec.decoder_weights
    return [weight for name, weight in decoder.items() if not name.startswith(early)]


def _audio_losses(config: Config, codec: Codec) -> tuple[nn.ModuleDict, dict[str, float]]:
    """The config's losses, apart from the discriminator's, and the weights of all of them."""
    losses, weights = nn.ModuleDict(), {}
    for name, node in config.losses.items():
        if not node:
            continue
        key, arguments = f"losses.{name}", dict(node)
        weights[name] = arguments.pop("weight", 1.0)
        if weights[name] < 0:
            raise UserError(f"{key}.weight={weights[name]} cannot work: it must be a number from 0 up.")
        if name in ADVERSARIAL_LOSSES:
            continue
        if not arguments.get("_target_"):
            nearest = suggest(name, weights.keys() - {name})
            raise UserError(f"This solver has no loss {name}.{nearest} Add yours with {key}._target_.")
        if "sample_rate" in inspect.signature(targets.resolve(key, arguments["_target_"])).parameters:
            arguments["sample_rate"] = codec.sample_rate
        losses[name] = targets.build(key, arguments)
    if not any(weights[name] for name in losses):
        raise UserError(
            f"The {codec.kind} codec decodes to audio, and no loss that compares audio has a weight. "
            "Use solver=compression, and leave losses.msspec.weight above 0."
        )
    return losses, weights
