"""A model that fills in masked tokens, one stream after another, in a few passes over the whole clip.

A stage is the making of one stream: the earlier streams are known, and the later ones are all masked.
"""

import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from audiotrain import UserError
from audiotrain.nn import Context, Generators, LanguageModel, LMOutput, Sampling, sample, uniform

MEAN_MASK_RATE = 2 / math.pi  # Of the cosine schedule.
GAP_SHARES = (0.2, 0.8)  # The shortest and the longest gap in training, as shares of a row.
MAX_DECODING_STEPS = 1000


class Magnet(LanguageModel):
    """MusicGen's transformer without its causal mask. The padding token also stands for a masked token."""

    def __init__(
        self,
        *args: Any,
        span_len: int = 3,
        subcodes_context: int = 5,
        conv_context: int = 0,
        first_stage_prob: float = 0.0,
        gap_prob: float = 0.0,
        decoding_steps: Sequence[int] = (20, 10, 10, 10),
        decoding_span_len: int | None = None,
        min_cfg_coef: float = 1.0,
        anneal_temp: bool = True,
        order_noise: float = 0.0,
        **kwargs: Any,
    ) -> None:
        """The defaults are MAGNeT's own, and the names are AudioCraft's where it has the setting.

        - `span_len`: tokens are masked in runs of this many frames.
        - `subcodes_context`: after the first stage, attention reaches this many frames to either side. -1 is no limit.
        - `conv_context`: a convolution mixes the embeddings of this many frames to either side. 0 leaves it out.
        - `first_stage_prob`: how often a training row is given the first stage, in place of a random stage.
        - `gap_prob`: how often a training row is masked only inside one long gap, as in in-painting.
        - `decoding_steps`: the passes of each stage. The last number also serves any further stages.
        - `decoding_span_len`: a pass keeps tokens in runs of this many frames. By default it is `span_len`.
        - `min_cfg_coef`: within each stage, guidance falls to this strength.
        - `anneal_temp`: within each stage, the temperature falls towards 0.
        - `order_noise`: at 0 a pass keeps its likeliest spans, and the higher this is, the more it keeps random spans.
        """
        super().__init__(*args, **kwargs)
        if self.end_token or self.delay_pattern.max_delay:
            raise UserError("A masked model needs codebooks_pattern.modeling=parallel, and cannot have an end token.")
        if not isinstance(decoding_steps, list | tuple) or not decoding_steps:
            raise UserError(f"model.decoding_steps={decoding_steps} cannot work: it must be a list, as in [20,10].")
        self.span_len = _checked("span_len", span_len, int, 1)
        self.subcodes_context = _checked("subcodes_context", subcodes_context, int, -1)
        self.conv_context = _checked("conv_context", conv_context, int, 0)
        self.first_stage_prob = _checked("first_stage_prob", first_stage_prob, float, 0, 1)
        self.gap_prob = _checked("gap_prob", gap_prob, float, 0, 1)
        self.decoding_steps = [_checked("decoding_steps", one, int, 1, MAX_DECODING_STEPS) for one in decoding_steps]
        decoding_span_len = span_len if decoding_span_len is None else decoding_span_len
        self.decoding_span_len = _checked("decoding_span_len", decoding_span_len, int, 1)
        self.min_cfg_coef = _checked("min_cfg_coef", min_cfg_coef, float, 0)
        self.anneal_temp = _checked("anneal_temp", anneal_temp, bool, False, True)
        self.order_noise = _checked("order_noise", order_noise, float, 0)
        self.step_seed: int | None = None  # From `MagnetSolver`. Under another solver, the micro-batch's seed serves.
        if conv_context:  # Attention alone takes a small model far longer to learn that neighbours sound alike.
            dim = self.config.dim
            self.conv = nn.Conv1d(dim, dim, 2 * conv_context + 1, groups=dim, bias=False)
            nn.init.zeros_(self.conv.weight)

    def embed(self, tokens: Tensor) -> Tensor:
        margin = self.conv_context
        if not margin:
            return super().embed(tokens)
        # Padded with tokens and not with zeros, so that a row's end is the same beside a longer row.
        padded = super().embed(F.pad(tokens, (margin, margin), value=self.padding_token))
        return padded[:, margin:-margin] + self.conv(padded.mT).mT

    def stage_states(
        self, tokens: Tensor, stages: Tensor, context: Context | None, is_real: Tensor | None = None
    ) -> Tensor:
        """[B, T, D] states for each row's stage, [B], from [B, K, T] tokens whose later streams are ignored."""
        is_later = torch.arange(self.codebooks, device=tokens.device)[:, None] > stages[:, None, None]
        reach = None
        if self.subcodes_context >= 0:
            reach = torch.where(stages > 0, self.subcodes_context, tokens.shape[2])
        return self.bidirectional_states(tokens.masked_fill(is_later, self.padding_token), context, is_real, reach)

    # Training

    @property
    def scored_share(self) -> float:
        """The share of all tokens that training masks and scores, on average."""
        return MEAN_MASK_RATE * (1 - self.gap_prob * (1 - sum(GAP_SHARES) / 2)) / self.codebooks

    def compute_predictions(self, tokens: Tensor, context: Context | None) -> LMOutput:
        """Training scores one stage of each row. Validation scores every stage, and gives the first one's states."""
        stages, masked_frames = self.draw_masks(tokens)
        masked = masked_frames[:, None].expand_as(tokens)
        streams = torch.arange(self.codebooks, device=tokens.device)

        def predict(stages: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            scored = masked & (streams == stages[:, None])[..., None]
            is_real = tokens[:, 0] != self.padding_token
            states = self.stage_states(tokens.masked_fill(scored, self.padding_token), stages, context, is_real)
            return scored, states, self.stream_logits(states, stages).float()

        if not self.training:
            _, each_states, each_logits = zip(*(predict(stage.expand_as(stages)) for stage in streams), strict=True)
            return LMOutput(torch.stack(each_logits, 1), tokens, masked, each_states[0])

        scored, states, logits = predict(stages)

        def cross_entropy(targets: Tensor) -> Tensor:
            stage_targets = targets[torch.arange(len(targets), device=targets.device), stages]
            return F.cross_entropy(logits.flatten(0, 1), stage_targets.flatten(), reduction="sum")

        return LMOutput(lambda: self.logits(states).transpose(1, 2), tokens, scored, states, cross_entropy)

    def draw_masks(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's stage, [B], and its masked frames, [B, T].

        A row's draw depends on the step and on its own tokens, and so not on the rows that share its batch.
        In validation it depends on its tokens alone.
        """
        seed = 0
        if self.training:
            seed = torch.initial_seed() if self.step_seed is None else self.step_seed
        stages, masked = np.zeros(len(tokens), np.int64), np.zeros(tokens[:, 0].shape, bool)
        for row, padded in enumerate(tokens.cpu().numpy()):
            real = padded[:, padded[0] != self.padding_token]
            rng = np.random.default_rng([seed, zlib.crc32(real.tobytes())])
            stages[row] = 0 if rng.random() < self.first_stage_prob else rng.integers(self.codebooks)
            if frames := real.shape[1]:
                length = math.ceil(frames * rng.uniform(*GAP_SHARES)) if rng.random() < self.gap_prob else frames
                # A gap that overhangs an end is moved inside, so that continuing a prompt is trained too.
                start = int(np.clip(rng.integers(frames) - length // 2, 0, frames - length))
                masked[row, start : start + length] = self._draw_spans(length, rng)
        return torch.from_numpy(stages).to(tokens.device), torch.from_numpy(masked).to(tokens.device)

    def _draw_spans(self, frames: int, rng: np.random.Generator) -> np.ndarray:
        """[frames] booleans: at least one span, and spans that may overlap, at a rate from the cosine schedule."""
        rate = math.cos(rng.random() * math.pi / 2)
        # A frame stays visible only if no span starts at any of `span_len` places. Some lie before the first frame.
        draws = rng.random(frames + self.span_len - 1)
        starts = draws <= max(1 - (1 - rate) ** (1 / self.span_len), draws.min())
        return np.convolve(starts, np.ones(self.span_len), "valid") > 0

    # Decoding

    def generate(
        self, prefix: Tensor, frames: int, context: Context | None, sampling: Sampling, generator: Generators
    ) -> Iterator[Tensor]:
        tokens = F.pad(prefix, (0, frames), value=self.padding_token)
        yield self.infill(tokens, tokens == self.padding_token, context, sampling, generator)[..., prefix.shape[2] :]

    @torch.no_grad()
    def infill(
        self, tokens: Tensor, masked: Tensor, context: Context | None, sampling: Sampling, generator: Generators
    ) -> Tensor:
        tokens = tokens.clone()
        for stage in range(self.codebooks):
            is_open = masked[:, stage]
            spans = self._in_spans(is_open, False).any(-1).sum(1, keepdim=True)
            steps = self.decoding_steps[min(stage, len(self.decoding_steps) - 1)]
            for step in range(steps):
                annealed = self._annealed(sampling, step / steps)
                tokens[:, stage].masked_fill_(is_open, self.padding_token)
                logits = self._guided_logits(tokens, stage, context, annealed.guidance)
                drawn = sample(logits, annealed, generator)
                tokens[:, stage] = torch.where(is_open, drawn, tokens[:, stage])

                confidence = self._confidence(logits, drawn, annealed.temperature, generator)
                spans_left = (spans * math.cos((step + 1) / steps * math.pi / 2)).floor()
                is_open = is_open & self._least_confident(confidence, is_open, spans_left)
        return tokens

    def _annealed(self, sampling: Sampling, progress: float) -> Sampling:
        """Guidance follows the share of tokens that are still masked, and the temperature falls in a line."""
        final = min(self.min_cfg_coef, sampling.guidance)
        guidance = final + (sampling.guidance - final) * math.cos(progress * math.pi / 2)
        return replace(
            sampling, guidance=guidance, temperature=sampling.temperature * (1 - self.anneal_temp * progress)
        )

    def _guided_logits(self, tokens: Tensor, stage: int, context: Context | None, guidance: float) -> Tensor:
        """[B, T, V]. Rows past the context's have the null condition. The heads are linear, so states are guided."""
        copies = 1 if context is None or guidance == 1 else 2
        stages = torch.full((copies * len(tokens),), stage, device=tokens.device)
        states = self.stage_states(tokens.repeat(copies, 1, 1), stages, context)
        if copies == 2:
            conditioned, null = states.chunk(2)
            states = torch.lerp(null, conditioned, guidance)
        return self.stream_logits(states, stages[: len(tokens)]).float()

    def _confidence(self, logits: Tensor, drawn: Tensor, temperature: float, generator: Generators) -> Tensor:
        """[B, T]: each drawn token's log-probability, with Gumbel noise.

        A small model is surest of silence and of held notes. Without the noise it keeps those first, and they spread.
        """
        confidence = (logits / max(temperature, 0.01)).log_softmax(-1).gather(-1, drawn[..., None])[..., 0]
        gumbel = -(-uniform(drawn.shape, generator, drawn.device).clamp(min=1e-9).log()).log()
        return confidence + self.order_noise * temperature * gumbel

    def _least_confident(self, confidence: Tensor, is_open: Tensor, counts: Tensor) -> Tensor:
        """[B, T]: True in each row's `counts` open spans whose best open token has the lowest confidence."""
        best = self._in_spans(confidence.masked_fill(~is_open, -math.inf), -math.inf).amax(-1)
        ranks = best.masked_fill(best == -math.inf, math.inf).argsort(dim=1, stable=True).argsort(1)
        return (ranks < counts).repeat_interleave(self.decoding_span_len, 1)[:, : is_open.shape[1]]

    def _in_spans(self, values: Tensor, filler: float) -> Tensor:
        """[B, T] to [B, spans, frames]. In decoding, spans do not overlap."""
        frames = self.decoding_span_len
        return F.pad(values, (0, -values.shape[1] % frames), value=filler).unflatten(1, (-1, frames))


def _checked(name: str, value: Any, kind: type, lowest: float, highest: float = math.inf) -> Any:
    if type(value) not in ((int, float) if kind is float else (kind,)) or not lowest <= value <= highest:
        limits = f"of {lowest} or more" if highest == math.inf else f"from {lowest} to {highest}"
        wanted = {bool: "true or false", int: f"a whole number {limits}", float: f"a number {limits}"}[kind]
        raise UserError(f"model.{name}={value} cannot work: it must be {wanted}.")
    return value
