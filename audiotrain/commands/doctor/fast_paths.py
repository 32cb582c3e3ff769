"""Holding each fast path that a model takes to its plain one, on this hardware."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from audiotrain.codec.spectral import Spectral
from audiotrain.commands.doctor.findings import Finding
from audiotrain.commands.doctor.kernels import Kernels, Pair, autocasting, difference
from audiotrain.models.base import AudioLM
from audiotrain.nn.conditioners import Prompt
from audiotrain.nn.context import Context, pad_rows
from audiotrain.nn.decoding import Stepper
from audiotrain.nn.text_encoders import T5Encoder

# As shares of a result's size. Rounding stays well below them, and a wrong kernel is off by about 1.
FLOAT32 = 1e-3
TF32 = 1e-2
HALF = 5e-2
HALF_THROUGH_ALL_LAYERS = 0.15
FRAMES = 24
NO_FIX = "Install the torch that constraints.txt names. If this still fails, report it with the output of --json."


class FastPath(NamedTuple):
    name: str
    run: Callable[[], Pair]
    tolerance: float
    fix: str = NO_FIX

    def check(self) -> Finding:
        found = difference(self.run())
        if found <= self.tolerance:
            return Finding(self.name, "ok", f"within {found:.0e} of the plain way")
        detail = f"differs from the plain way by {found:.1e}, where rounding explains up to {self.tolerance:.0e}"
        return Finding(self.name, "failed", detail, self.fix)


def fast_paths(model: AudioLM, prompt: Prompt, dtype: torch.dtype, is_compiled: bool) -> Iterator[FastPath]:
    """`model` is loaded on the job's device, and `dtype` is what the job autocasts to."""
    device = model.device
    kernels = Kernels(model.lm, device, dtype)
    whole = _WholeModel(model, prompt, dtype)
    full = FLOAT32 if device.type == "cpu" else TF32
    is_mixed = dtype != torch.float32
    training = HALF if is_mixed else full
    training_fix = "Train with autocast=false." if is_mixed else NO_FIX

    yield FastPath("self-attention", kernels.self_attention, training, training_fix)
    if model.lm.conditioned:
        yield FastPath("cross-attention", kernels.cross_attention, training, training_fix)
        yield FastPath("null rows", whole.null_rows, full)
    yield FastPath("loss", kernels.loss, training, training_fix)
    yield FastPath("fused optimizer", kernels.optimizer, FLOAT32)
    if isinstance(model.conditioner.text, T5Encoder):
        yield FastPath("kept T5 states", whole.kept_states, full)
    if model.lm.is_stock:  # Otherwise it has no fast step.
        yield FastPath("decoding step", whole.decoding, full)
    if device.type == "cpu":
        yield FastPath("product of few rows", kernels.few_rows, full)
        yield FastPath("int8 product", kernels.int8, HALF, "Generate without --precision int8.")
    else:
        yield FastPath("beside the CPU", whole.beside_the_cpu, HALF, "Train with trainer.accelerator=cpu.")
    if isinstance(model.codec, Spectral):
        yield FastPath("spectral decoder", kernels.spectral_decoder, full)
    if is_mixed:
        yield FastPath("mixed precision", whole.mixed_precision, HALF_THROUGH_ALL_LAYERS, training_fix)
    if is_compiled:  # Last, because the model stays compiled.
        tolerance = HALF_THROUGH_ALL_LAYERS if is_mixed else full
        yield FastPath("compiled blocks", whole.compiled, tolerance, "Leave out compile=true.")


class _WholeModel:
    """Each public method gives a `Pair`, from the model's own weights."""

    def __init__(self, model: AudioLM, prompt: Prompt, dtype: torch.dtype) -> None:
        self._model = model
        self._lm = model.lm
        self._prompt = prompt
        self._dtype = dtype
        generator = torch.Generator().manual_seed(0)
        self._tokens = torch.randint(model.lm.codebook_size, (2, model.lm.codebooks, FRAMES), generator=generator)

    @torch.no_grad()
    def null_rows(self) -> Pair:
        states = self._lm.embed(self._on_device()[:1, :, :3])  # Any states will do.
        mask = torch.ones(2, 3, dtype=torch.bool, device=states.device)
        pace = torch.ones(2, device=states.device)
        skipping = Context(states, mask[:1], text_per_frame=pace[:1])
        attending_to_zeros = Context(pad_rows(states, 2), mask, text_per_frame=pace)
        return [self._states(skipping)], [self._states(attending_to_zeros)]

    def kept_states(self) -> Pair:
        encoder = self._model.conditioner.text
        assert isinstance(encoder, T5Encoder)
        ids = self._on_device()[:, 0] % encoder.encoder.config.vocab_size
        mask = torch.arange(FRAMES, device=ids.device) < torch.tensor([[FRAMES], [FRAMES // 2]], device=ids.device)
        with torch.no_grad():
            plain = encoder(ids, mask)[mask]
        return [encoder(ids, mask)[mask] for _ in range(2)], [plain, plain]

    @torch.no_grad()
    def decoding(self) -> Pair:
        def states(fast: bool) -> Tensor:
            self._lm.fast = fast
            stepper = Stepper(self._lm, self._context(), FRAMES)
            return torch.stack([stepper(step) for step in self._on_device().split(1, 2)])

        plain = states(fast=False)
        return [states(fast=True)], [plain]

    def beside_the_cpu(self) -> Pair:
        device = self._model.device
        on_device = [*self._states_and_gradient(torch.float32), self._sound()]
        self._model.cpu()
        try:
            return on_device, [*self._states_and_gradient(torch.float32), self._sound()]
        finally:
            self._model.to(device)

    def mixed_precision(self) -> Pair:
        return self._states_and_gradient(self._dtype), self._states_and_gradient(torch.float32)

    def compiled(self) -> Pair:
        plain = self._states_and_gradient(self._dtype)
        self._lm.transformer.compile_blocks()
        return self._states_and_gradient(self._dtype), plain

    def _states_and_gradient(self, dtype: torch.dtype) -> list[Tensor]:
        """The first layer's gradient has passed through all the others."""
        with autocasting(self._model.device, dtype):
            states = self._states(self._context())
        direction = torch.randn(states.shape, generator=torch.Generator().manual_seed(0)).to(states)
        first_layer = next(self._lm.transformer.blocks[0].parameters())
        return [states, *torch.autograd.grad(states, first_layer, direction)]

    def _sound(self) -> Tensor:
        """Its spectrum, since a codec's phases may drift apart with rounding."""
        sound = torch.from_numpy(self._model.to_audio(self._tokens[0])).flatten()
        return torch.stack([band.square().mean().sqrt() for band in torch.fft.rfft(sound).abs().chunk(FRAMES)])

    def _states(self, context: Context | None) -> Tensor:
        return self._lm.states(self._on_device(), context, None)

    def _context(self) -> Context | None:
        return self._model.context([self._prompt])

    def _on_device(self) -> Tensor:
        return self._tokens.to(self._model.device)
