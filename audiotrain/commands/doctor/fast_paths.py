"""Comparing each optimised code path that a model uses with its plain version, on this hardware.

Every check runs the model's own weights on a few random tokens.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from audiotrain.models.base import AudioLM
from audiotrain.nn.conditioners import Prompt
from audiotrain.nn.context import Context, pad_rows
from audiotrain.nn.decoding import Stepper
from audiotrain.nn.fast_decoding import set_precision
from audiotrain.nn.kernels import plain_kernels
from audiotrain.nn.text_encoders import T5Encoder
from audiotrain.utils.devices import seeded

# Tolerances, relative to the norm of the plain result. Rounding stays well below them, and a broken kernel is off by
# about 1.
FLOAT32 = 1e-3
TF32 = 1e-2
ACROSS_DEVICES = 5e-2
HALF_PRECISION = 0.15
INT8 = 0.3
TRAINING_FRAMES = 150  # Far more than a prompt has tokens, as folded cross-attention needs.
DECODING_STEPS = 24
SPECTRUM_BANDS = 24
NO_FIX = "Install the torch that constraints.txt names. If this still fails, report it with the output of --json."

Pair = tuple[Sequence[Tensor], Sequence[Tensor]]  # The fast path's results, and the plain path's.


class FastPath(NamedTuple):
    name: str
    run: Callable[[], Pair]
    tolerance: float
    fix: str = NO_FIX

    def relative_error(self) -> float:
        """The largest among the results. It is infinite if a result is not finite."""
        errors = []
        for results in zip(*self.run(), strict=True):
            fast, plain = (result.detach().cpu().double() for result in results)
            gap = float((fast - plain).norm())
            errors.append(gap / max(float(plain.norm()), 1e-30) if math.isfinite(gap) else math.inf)
        return max(errors)


def fast_paths(model: AudioLM, prompt: Prompt, dtype: torch.dtype, is_compiled: bool) -> Iterator[FastPath]:
    """The checks that apply to a model. It is loaded on the job's device, and `dtype` is what the job autocasts to."""
    checks = _Checks(model, prompt, dtype)
    is_cpu = model.device.type == "cpu"
    is_mixed = dtype != torch.float32
    full_precision = FLOAT32 if is_cpu else TF32

    yield FastPath("training kernels", checks.training_kernels, full_precision)
    if isinstance(model.conditioner.text, T5Encoder):
        yield FastPath("cached T5 states", checks.cached_text_states, full_precision)
    if model.lm.is_stock:  # A model with a user's own classes decodes through its `forward` instead.
        if model.lm.conditioned:
            yield FastPath("null condition", checks.null_condition, full_precision)
        yield FastPath("decoding step", checks.decoding, full_precision)
        if is_cpu:
            yield FastPath("int8 decoding", checks.int8, INT8, "Generate without --precision int8.")
    if not is_cpu:
        yield FastPath("GPU against CPU", checks.against_cpu, ACROSS_DEVICES, "Train with trainer.accelerator=cpu.")
    if is_mixed:
        yield FastPath("mixed precision", checks.mixed_precision, HALF_PRECISION, "Train with autocast=false.")
    if is_compiled:  # Last, because the model stays compiled.
        tolerance = HALF_PRECISION if is_mixed else full_precision
        yield FastPath("compiled blocks", checks.compiled, tolerance, "Leave out compile=true.")


class _Checks:
    """Each public method returns a `Pair`."""

    def __init__(self, model: AudioLM, prompt: Prompt, dtype: torch.dtype) -> None:
        self._model = model
        self._lm = model.lm.requires_grad_()
        self._prompt = prompt
        self._dtype = dtype
        shape = (2, model.lm.codebooks, min(model.window, TRAINING_FRAMES))  # The second row has the null condition.
        self._cpu_tokens = torch.randint(model.lm.codebook_size, shape, generator=torch.Generator().manual_seed(0))

    @property
    def _tokens(self) -> Tensor:
        return self._cpu_tokens.to(self._model.device)

    def training_kernels(self) -> Pair:
        """Attention and the fused loss, against PyTorch's unfused operations."""
        with plain_kernels(), sdpa_kernel(SDPBackend.MATH):
            plain = self._training_pass()
        return self._training_pass(), plain

    def cached_text_states(self) -> Pair:
        """T5 on the same ids twice. With gradients enabled, the second call reads the cache."""
        encoder = self._model.conditioner.text
        assert isinstance(encoder, T5Encoder)
        ids = self._tokens[:, 0] % encoder.encoder.config.vocab_size
        mask = torch.ones_like(ids, dtype=torch.bool)
        mask[1, 1 + ids.shape[1] // 2 :] = False
        with torch.no_grad():
            plain = encoder(ids, mask)[mask]
        return [encoder(ids, mask)[mask] for _ in range(2)], [plain, plain]

    @torch.no_grad()
    def null_condition(self) -> Pair:
        """Skipping cross-attention for a row, against attending to zero states."""
        states = self._lm.embed(self._tokens)[:1, :3]  # Any states will do.
        mask = torch.ones(2, states.shape[1], dtype=torch.bool, device=states.device)
        pace = torch.ones(2, device=states.device)
        skipping = Context(states, mask[:1], text_per_frame=pace[:1])
        attending = Context(pad_rows(states, 2), mask, text_per_frame=pace)
        return [self._lm.states(self._tokens, skipping)], [self._lm.states(self._tokens, attending)]

    def decoding(self) -> Pair:
        """A large model's int16 weights also round far less than the tolerance."""
        return [self._decoded_logits(self._model, fast=True)], [self._decoded_logits(self._model, fast=False)]

    def int8(self) -> Pair:
        quantised = self._model.sharing_weights()
        set_precision(quantised.lm, "int8")
        return [self._decoded_logits(quantised, fast=True)], [self._decoded_logits(self._model, fast=False)]

    def against_cpu(self) -> Pair:
        device = self._model.device
        on_device = [*self._training_pass(), self._decoded_spectrum()]
        self._model.cpu()
        try:
            return on_device, [*self._training_pass(), self._decoded_spectrum()]
        finally:
            self._model.to(device)

    def mixed_precision(self) -> Pair:
        return self._training_pass(self._dtype), self._training_pass()

    def compiled(self) -> Pair:
        plain = self._training_pass(self._dtype)
        self._lm.transformer.compile_blocks()
        return self._training_pass(self._dtype), plain

    def _training_pass(self, dtype: torch.dtype = torch.float32) -> list[Tensor]:
        """The final states, the loss, and the gradients of the heads and of the first weight, which is the deepest."""
        device = self._model.device
        is_mixed = dtype != torch.float32
        # Seeded, because a user's model may draw random masks or noise.
        with seeded(device, 0), torch.autocast(device.type, dtype if is_mixed else None, enabled=is_mixed):
            output = self._lm.compute_predictions(self._tokens, self._model.context([self._prompt]))
            loss = output.cross_entropy()
        weights = [next(self._lm.parameters()), *self._lm.heads.parameters()]
        return [output.states, loss, *torch.autograd.grad(loss, weights, materialize_grads=True)]

    @torch.no_grad()
    def _decoded_logits(self, model: AudioLM, fast: bool) -> Tensor:
        """[steps, 1, K, V] guided logits, from decoding a row of the tokens one step at a time."""
        model.lm.fast = fast
        stepper = Stepper(model.lm, model.context([self._prompt]), DECODING_STEPS)
        steps = self._tokens[:1, :, :DECODING_STEPS].split(1, 2)
        return torch.stack([stepper.guided_logits(step, guidance=2.0) for step in steps])

    def _decoded_spectrum(self) -> Tensor:
        """The level of the codec's output in each band. The waveforms' phases may drift apart with rounding."""
        sound = torch.from_numpy(self._model.to_audio(self._cpu_tokens[0])).flatten()
        return torch.stack([band.square().mean().sqrt() for band in torch.fft.rfft(sound).abs().chunk(SPECTRUM_BANDS)])
