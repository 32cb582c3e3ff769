"""The language model over codec tokens, and its variants for Parler-TTS and for code vectors."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from audiotrain.nn.attention import Attention, LayerCache
from audiotrain.nn.context import Context, open_empty_rows
from audiotrain.nn.decoding import Generators, Sampling, decode_autoregressively
from audiotrain.nn.kernels import UNSCORED, code_cross_entropy, is_plain_linear
from audiotrain.nn.patterns import DelayPattern
from audiotrain.nn.transformer import Block, Transformer, TransformerConfig
from audiotrain.utils.devices import bfloat16_is_faster
from audiotrain.utils.errors import UserError
from audiotrain.utils.rebuildable import Rebuildable, Spec, is_built_in

MAX_LOG_PRECISION = 7.0


class LMOutput:
    """A model's predictions for a batch, aligned with its undelayed frames. This is what a `Loss` reads.

    - `logits`: [B, K, T, V] in float32.
    - `targets`: [B, K, T], the tokens to predict. Where `mask` is False they are -100, as torch's losses expect.
    - `mask`: [B, K, T], True where a token is scored.
    - `states`: [B, T, D], the final states. With delays, state t is the one that predicts frame t of the first stream.
    - `model`: the whole `AudioLM` that made the predictions.
    - `extras`: whatever else a model passes to its losses, by name.

    For a model with an end token, T is one more than the batch's frames, and each row's end is among the targets.
    """

    def __init__(
        self,
        logits: Tensor | Callable[[], Tensor],
        targets: Tensor,
        mask: Tensor,
        states: Tensor,
        fused_cross_entropy: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        """`logits` may be a function, which is called only if a loss reads them.

        `fused_cross_entropy` then takes the `targets`, and returns their summed cross-entropy with less work.
        """
        self._logits = logits
        self.targets = targets.masked_fill(~mask, UNSCORED)
        self.mask = mask
        self.states = states
        self.model: Any = None
        self.extras: dict[str, Any] = {}
        self.fused_cross_entropy = fused_cross_entropy

    @property
    def logits(self) -> Tensor:
        self._logits = (self._logits if isinstance(self._logits, Tensor) else self._logits()).float()
        return self._logits

    @logits.setter
    def logits(self, logits: Tensor) -> None:
        self._logits = logits

    def cross_entropy(self) -> Tensor:
        """The sum over the scored tokens. It is fused only while nothing has read or replaced the logits."""
        targets = self.targets.masked_fill(~self.mask, UNSCORED)
        if self.fused_cross_entropy and not isinstance(self._logits, Tensor):
            return self.fused_cross_entropy(targets)
        return F.cross_entropy(self.logits.flatten(0, 2), targets.flatten(), ignore_index=UNSCORED, reduction="sum")


class LanguageModel(Rebuildable):
    """MusicGen's decoder: K summed token embeddings, a transformer, and K output heads.

    Choose a subclass with `model._target_`. Its constructor takes `*args, **kwargs` and passes them on. The methods
    to override, from the inside out:

    - `embed`, `states` and `logits` are the three stages of `forward`.
    - `forward` maps delayed tokens to logits, in training and in decoding alike.
    - `compute_predictions` is the training pass, and `generate` is decoding. Override both for a model that is not
      autoregressive, and call `bidirectional_states` in them.
    - `infill` draws some of a clip's tokens anew. A model that has it can in-paint and make variations.

    Token `codebook_size` is the padding token, which also starts a sequence.
    """

    supplied = (
        *("config", "codebooks", "codebook_size", "conditioned", "block", "attention"),
        *("end_token", "ctc_symbols", "delay_pattern", "vocabulary", "code_width", "input_noise"),
    )

    def __init__(
        self,
        config: TransformerConfig,
        codebooks: int,
        codebook_size: int,
        conditioned: bool,
        end_token: bool = False,
        ctc_symbols: int = 0,
        delay_pattern: Sequence[int] | None = None,
        block: Callable[..., Block] = Block,
        attention: Callable[..., Attention] = Attention,
    ) -> None:
        """`codebooks` is K, the number of token streams, which in stereo is twice the codec's.

        - `conditioned`: whether the blocks have cross-attention.
        - `end_token`: the leading stream predicts padding once, to end the sequence. Otherwise padding is never
          predicted.
        - `ctc_symbols`: the vocabulary size of an extra head that reads the transcript back from the states, or 0.
        - `delay_pattern`: a delay for each stream. By default stream k runs k steps late.
        """
        super().__init__()
        self.config = config
        self.codebooks = codebooks
        self.codebook_size = codebook_size
        self.padding_token = codebook_size
        self.conditioned = conditioned
        self.end_token = end_token
        self.ctc_symbols = ctc_symbols
        self.fast = False  # Whether decoding may bypass the modules' hooks, which training relies on.
        self.exact = False  # Whether `fast` decoding on a CPU must keep to the weights' own precision.
        delays = tuple(range(codebooks) if delay_pattern is None else delay_pattern)
        self.delay_pattern = DelayPattern(delays)
        if len(delays) != codebooks:
            raise UserError(f"The delay pattern {list(delays)} must have a delay for each of {codebooks} streams.")
        self._make_layers(partial(Transformer, config, conditioned, block, attention))

    def _make_layers(self, make_transformer: Callable[[], Transformer]) -> None:
        dim = self.config.dim
        # The K tables lie end to end, as do the K heads, so that each is one operation.
        self.embedding: nn.Embedding | nn.Linear = nn.Embedding(self.codebooks * self.table_size, dim)
        self.transformer = make_transformer()
        self.heads = nn.Linear(dim, self.codebooks * self.head_size, bias=False)
        if self.ctc_symbols:
            self.ctc = nn.Linear(dim, self.ctc_symbols + 1)  # The last output is the blank.
        nn.init.normal_(self.embedding.weight, std=dim**-0.5)

    @property
    def table_size(self) -> int:
        """The number of tokens that each stream can read."""
        return self.codebook_size + 1

    @property
    def head_size(self) -> int:
        """V, the number of tokens that each stream has a logit for."""
        return self.table_size if self.end_token else self.codebook_size

    @property
    def start_token(self) -> int:
        return self.padding_token

    @property
    def ending_streams(self) -> Sequence[int]:
        """The streams that are scored on an end token."""
        return [self.delay_pattern.leader] if self.end_token else []

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    # The forward pass

    def forward(self, tokens: Tensor, context: Context | None, cache: list[LayerCache] | None = None) -> Tensor:
        """Delayed [B, K, T] tokens to [B, T, K, V] logits for the step after each.

        With a cache, `tokens` holds only the steps that follow the cached ones.
        """
        return self.logits(self.states(tokens, context, cache))

    def embed(self, tokens: Tensor) -> Tensor:
        """[B, K, T] tokens to the transformer's [B, T, D] inputs."""
        return self.embedding(tokens + self._table_offsets(tokens.device)).sum(1)

    def states(self, tokens: Tensor, context: Context | None, cache: list[LayerCache] | None = None) -> Tensor:
        """Delayed [B, K, T] tokens to the final [B, T, D] states."""
        return self.transformer(self.embed(tokens), context, cache=cache)

    def bidirectional_states(
        self, tokens: Tensor, context: Context | None, mask: Tensor | None = None, reach: Tensor | None = None
    ) -> Tensor:
        """[B, K, T] tokens to [B, T, D] states, where every step sees every step at which the [B, T] `mask` is True.

        `reach`, [B], limits each row's attention to so many steps on either side.
        """
        visible = torch.ones_like(tokens[:, 0], dtype=torch.bool) if mask is None else open_empty_rows(mask)
        may_round = self.fast and not self.exact and not torch.is_grad_enabled()
        is_rounded = may_round and bfloat16_is_faster(tokens.device, self.config.dim)
        with torch.autocast("cpu", torch.bfloat16) if is_rounded else nullcontext():
            return self.transformer(self.embed(tokens), context, mask=visible, reach=reach)

    def logits(self, states: Tensor) -> Tensor:
        """[..., D] states to [..., K, V] logits."""
        return self.scores(self.heads(states))

    def stream_logits(self, states: Tensor, streams: Tensor) -> Tensor:
        """[B, T, D] states to the [B, T, V] logits of one stream for each row, which the [B] `streams` names."""
        is_stock = is_plain_linear(self.heads) and self.heads.out_features == self.codebooks * self.head_size
        if is_stock and not self.overrides("logits", "scores"):
            return states @ self.heads.weight.unflatten(0, (self.codebooks, -1))[streams].mT
        return self.logits(states)[torch.arange(len(states), device=states.device), :, streams]

    def scores(self, head_outputs: Tensor) -> Tensor:
        """The heads' outputs to [..., K, V] logits."""
        return head_outputs.unflatten(-1, (self.codebooks, -1))

    def _table_offsets(self, device: torch.device) -> Tensor:
        """[K, 1]: the row of `embedding` at which each stream's table starts."""
        return torch.arange(self.codebooks, device=device)[:, None] * self.table_size

    # Training

    def compute_predictions(self, tokens: Tensor, context: Context | None) -> LMOutput:
        """Predict each token of [B, K, T] frames from the true tokens before it. Short rows end in `padding_token`."""
        targets, mask = self._targets(tokens)
        inputs = self._delayed_inputs(targets)
        if self.overrides("forward"):
            logits, states = self._forward_with_states(inputs, context)
        else:
            logits, states = None, self.states(inputs, context, None)

        pattern = self.delay_pattern

        def frame_logits() -> Tensor:
            return pattern.undo((self.logits(states) if logits is None else logits).transpose(1, 2))

        def fused_cross_entropy(targets: Tensor) -> Tensor:
            return self._cross_entropy(states.flatten(0, 1), pattern.apply(targets, UNSCORED).mT.flatten(0, 1))

        output = LMOutput(frame_logits, targets, mask, states.narrow(1, pattern.min_delay, targets.shape[2]))
        output.extras["step_states"] = states  # [B, T + max_delay, D]
        if not self.overrides("forward", "logits") and is_plain_linear(self.heads):
            output.fused_cross_entropy = fused_cross_entropy
        return output

    def loss(self, tokens: Tensor, context: Context | None) -> Tensor:
        """The cross-entropy, summed over the real tokens of [B, K, T] frames."""
        return self.compute_predictions(tokens, context).cross_entropy()

    def teacher_forced_logits(self, tokens: Tensor, context: Context | None) -> Tensor:
        """[B, K, T] frames to [B, K, T, V]: the prediction of each token, given the true tokens before it."""
        return self.delay_pattern.undo(self(self._delayed_inputs(tokens), context).transpose(1, 2))

    def _delayed_inputs(self, tokens: Tensor) -> Tensor:
        """What the model reads to predict each delayed step of [B, K, T] frames: the step before it."""
        delayed = self.delay_pattern.apply(tokens, self.padding_token, self.start_token)
        return F.pad(delayed[..., :-1], (1, 0), value=self.start_token)

    def _targets(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The frames to predict, and which tokens are scored. The end token is a row's first padding token."""
        if not self.end_token:
            return tokens, tokens < self.padding_token
        targets = F.pad(tokens, (0, 1), value=self.padding_token)  # Room for the longest row to end.
        mask = targets < self.padding_token
        lengths = mask[:, 0].sum(1, keepdim=True)
        for stream in self.ending_streams:
            mask[:, stream].scatter_(1, lengths, lengths > 0)  # An empty row has no end.
        return targets, mask

    def _cross_entropy(self, states: Tensor, targets: Tensor) -> Tensor:
        """The sum over [N, K] targets, straight from [N, D] states."""
        logits = F.linear(states, self.heads.weight).view(targets.numel(), -1).float()
        return F.cross_entropy(logits, targets.flatten(), ignore_index=UNSCORED, reduction="sum")

    def _forward_with_states(self, inputs: Tensor, context: Context | None) -> tuple[Tensor, Tensor]:
        """Call an overridden `forward`, and catch the states that its heads read or that its transformer returned."""
        seen: list[Tensor] = []
        with ExitStack() as hooks:
            hooks.enter_context(self.transformer.register_forward_hook(lambda _, args, result: seen.append(result)))
            hooks.enter_context(self.heads.register_forward_pre_hook(lambda _, args: seen.extend(args[:1])))
            logits = self(inputs, context)
        rows, streams, steps = inputs.shape
        if not isinstance(logits, Tensor) or logits.shape != (rows, steps, streams, self.head_size):
            found = list(logits.shape) if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
            raise UserError(
                f"{self.built_class.__name__}.forward must return logits of the shape [B, T, K, V], which here is "
                f"{[rows, steps, streams, self.head_size]}, and it returned {found}."
            )
        states = [tensor for tensor in seen if tensor.shape == (rows, steps, self.config.dim)]
        return logits, states[-1] if states else self.states(inputs, context, None)

    # Decoding

    def generate(
        self, prefix: Tensor, frames: int, context: Context | None, sampling: Sampling, generator: Generators
    ) -> Iterable[Tensor]:
        """Continue [B, K, P] tokens, where P may be 0, by `frames` frames. Yield them in order, as [B, K, N] runs.

        `audiotrain.nn.sample(logits, sampling, generator)` draws tokens. A model with an end token may pad a row that
        has ended, and stop once all have.
        """
        return decode_autoregressively(self, prefix, frames, context, sampling, generator)

    def infill(
        self, tokens: Tensor, masked: Tensor, context: Context | None, sampling: Sampling, generator: Generators
    ) -> Tensor:
        """[B, K, T] tokens, drawn anew where the [B, K, T] `masked` is True. T is at most the model's window."""
        raise NotImplementedError("An autoregressive model cannot read the tokens after a gap.")

    @property
    def can_infill(self) -> bool:
        return type(self).infill is not LanguageModel.infill

    def frozen_embedding(self) -> Callable[[Tensor], Tensor]:
        """`embed` from [B, K, 1] to [B, D], for many calls between which the weights do not change."""
        table = self.embedding.weight
        offsets = self._table_offsets(table.device)
        return lambda tokens: F.embedding(tokens + offsets, table).sum((1, 2))

    # Building, storing and growing

    @classmethod
    def build(cls, classes: dict[str, Spec], **arguments: Any) -> "LanguageModel":
        """This variant of the model, with any custom `classes` for "model", "block" and "attention"."""
        arguments |= {name: classes[name] for name in ("block", "attention") if name in classes}
        if "model" not in classes:
            return cls(**arguments)
        custom = classes["model"]
        return custom._replace(cls=_subclass_of_both(custom.cls, cls))(**arguments)

    def custom_classes(self) -> dict[str, Spec]:
        """The classes to give to `build`, read from the modules themselves so that none can load as the stock one."""
        blocks: list[Any] = list(self.transformer.blocks)
        block = _shared_spec("blocks", blocks, Block)
        if block.cls is Block:
            attention = _shared_spec("self-attention layers", [one.self_attention for one in blocks], Attention)
        else:
            attention = blocks[0].attention_spec
        specs = {"model": self.spec(), "block": block, "attention": attention}
        return {name: spec for name, spec in specs.items() if not is_built_in(spec.cls)}

    @property
    def is_stock(self) -> bool:
        """Whether every module is of a class that the fast decoding paths know."""
        classes = {vars(module).get("built_class", type(module)) for module in self.modules()}
        return all(is_built_in(cls) or cls.__module__.startswith("torch.nn.") for cls in classes)

    def options(self) -> dict[str, Any]:
        """The arguments that this variant takes beside its sizes, as a stored model keeps them."""
        delays = list(self.delay_pattern.delays)
        return {"end_token": self.end_token, "ctc_symbols": self.ctc_symbols, "delay_pattern": delays}

    @torch.no_grad()
    def start_from_codes(self, vectors: Tensor | None) -> None:
        """Start the embeddings as a random projection of the codec's [K, size, width] code vectors, if it has any.

        Tokens that sound alike then begin alike, which the model would otherwise spend its first hours learning.
        """
        if vectors is None or not self._has_stock_tables:
            return
        centred = vectors - vectors.mean(1, keepdim=True)
        by_channel = self.embedding.weight.view(len(vectors), -1, self.table_size, self.config.dim)
        for channel in range(by_channel.shape[1]):  # Each has its own projection, or their sum would hide the side.
            projected = centred @ torch.randn(vectors.shape[-1], self.config.dim, device=vectors.device)
            by_channel[:, channel, : self.codebook_size] += projected / projected[0].std().clamp(min=1e-8)

    @torch.no_grad()
    def grow_to_stereo(self) -> None:
        """Give each channel a copy of every table and head. On equal channels it then predicts what it did in mono."""
        if not self._has_stock_tables or not is_plain_linear(self.heads):
            raise UserError(f"{self.built_class.__name__} has its own embedding or heads, so it cannot grow to stereo.")

        def for_both_channels(weight: Tensor) -> nn.Parameter:
            return nn.Parameter(weight.unflatten(0, (self.codebooks, -1)).repeat_interleave(2, 0).flatten(0, 1))

        self.embedding = nn.Embedding.from_pretrained(for_both_channels(self.embedding.weight / 2), freeze=False)
        self.heads.weight = for_both_channels(self.heads.weight)
        self.heads.out_features *= 2
        self.codebooks *= 2
        self.delay_pattern = DelayPattern(tuple(delay for delay in self.delay_pattern.delays for _ in range(2)))

    @torch.no_grad()
    def resize_ctc(self, symbols: int) -> None:
        """Make, grow or, for 0 symbols, remove the CTC head. Old symbols keep their rows, and the blank stays last."""
        old_symbols, self.ctc_symbols = self.ctc_symbols, symbols
        if not symbols:
            del self.ctc
            return
        head = nn.Linear(self.config.dim, symbols + 1)
        if old_symbols:
            for new, old in zip(head.parameters(), self.ctc.parameters(), strict=True):
                new[:old_symbols] = old[:old_symbols]
                new[-1] = old[-1]
        self.ctc = head

    @property
    def _has_stock_tables(self) -> bool:
        """False if a subclass has replaced the embedding with one of another kind or size."""
        shape = (self.codebooks * self.table_size, self.config.dim)
        return isinstance(self.embedding, nn.Embedding) and self.embedding.weight.shape == shape

    def forward_flops(self, rows: int, frames: int, conditioned_rows: int, text: int, prefix: int = 0) -> float:
        """The stock layers' matrix products, with causal attention at half and no cross-attention for null rows.

        `text` is the number of states in cross-attention, and `prefix` the number before the first frame.
        """
        dim = self.config.dim
        scored_steps = frames + self.delay_pattern.max_delay
        steps = prefix + scored_steps
        self_attention = 4 * steps * dim * dim + steps * steps * dim
        feed_forward = 2 * self.config.hidden_scale * steps * dim * dim
        block = rows * (self_attention + feed_forward)
        if self.conditioned:
            block += conditioned_rows * (2 * (steps + text) * dim * dim + 2 * steps * text * dim)
        heads = rows * scored_steps * getattr(self.heads, "out_features", self.codebooks * self.head_size) * dim
        return 2.0 * (self.config.num_layers * block + heads)  # A multiplication and an addition for each product.


class ParlerLanguageModel(LanguageModel):
    """Parler-TTS's decoder. After the codes come the end token, a start token, and unused ones up to `vocabulary`."""

    def __init__(
        self, config: TransformerConfig, codebooks: int, codebook_size: int, *args: Any, vocabulary: int, **kwargs: Any
    ) -> None:
        if vocabulary <= codebook_size:
            raise ValueError(f"a vocabulary of {vocabulary} has no end token after {codebook_size} codes")
        self.vocabulary = vocabulary
        kwargs["end_token"] = True
        super().__init__(config, codebooks, codebook_size, *args, **kwargs)

    @property
    def table_size(self) -> int:
        return self.vocabulary + 1

    @property
    def head_size(self) -> int:
        return self.vocabulary

    @property
    def start_token(self) -> int:
        return self.padding_token + 1

    @property
    def ending_streams(self) -> Sequence[int]:
        """All of them. Our decoding needs only the first to end, but the parler-tts package waits for each."""
        return range(self.codebooks)

    def options(self) -> dict[str, Any]:
        return {"vocabulary": self.vocabulary, "delay_pattern": list(self.delay_pattern.delays)}


class CodeLanguageModel(LanguageModel):
    """The model of tts/voice. It knows tokens only by the codec's code vectors, and so learns from minutes of audio.

    It reads a projection of the vectors. Each head predicts a vector, and a token's logit is its nearness to that. So
    what is learnt about one token holds for those that sound like it. There is no end token and no embedding table.
    """

    codes: Tensor  # [K, size + 1, code_width]. The padding token's vector is zeros.

    def __init__(self, *args: Any, code_width: int, input_noise: float = 0.0, **kwargs: Any) -> None:
        """`input_noise` is added to the vectors in training, or the model would mostly repeat the previous frame."""
        self.code_width = code_width
        self.input_noise = input_noise
        super().__init__(*args, **kwargs)

    def _make_layers(self, make_transformer: Callable[[], Transformer]) -> None:
        self.embedding = nn.Linear(self.codebooks * self.code_width, self.config.dim)
        self.transformer = make_transformer()
        # For each codebook, a vector and the logarithm of the precision with which it is predicted.
        self.heads = nn.Linear(self.config.dim, self.codebooks * (self.code_width + 1), bias=False)
        nn.init.zeros_(self.heads.weight)
        self.register_buffer("codes", torch.zeros(self.codebooks, self.codebook_size + 1, self.code_width))

    def options(self) -> dict[str, Any]:
        delays = list(self.delay_pattern.delays)
        return {"code_width": self.code_width, "input_noise": self.input_noise, "delay_pattern": delays}

    @torch.no_grad()
    def start_from_codes(self, vectors: Tensor | None) -> None:
        """Take the codec's [K, size, code_width] vectors, scaled so that their components are about 1."""
        assert vectors is not None
        centred = vectors - vectors.mean(1, keepdim=True)
        self.codes[:, : self.codebook_size] = centred / centred[centred != 0].std()

    @torch.no_grad()
    def change_basis(self, to_old: Tensor, from_old: Tensor) -> None:
        """Make weights that were trained on other codes fit `codes`. The matrices map flattened frames of vectors."""
        self.embedding.weight.copy_(self.embedding.weight @ to_old.T)
        vector_heads = self.heads.weight.view(self.codebooks, self.code_width + 1, -1)[:, : self.code_width]
        vector_heads.copy_((from_old.T @ vector_heads.flatten(0, 1)).view_as(vector_heads))

    def embed(self, tokens: Tensor) -> Tensor:
        vectors = F.embedding(tokens + self._table_offsets(tokens.device), self.codes.flatten(0, 1))
        if self.training and self.input_noise:
            vectors = vectors + self.input_noise * torch.randn_like(vectors)
        return self.embedding(vectors.transpose(1, 2).flatten(2))

    def frozen_embedding(self) -> Callable[[Tensor], Tensor]:
        codes = self.codes.flatten(0, 1)
        offsets = self._table_offsets(codes.device)
        project = self.embedding.forward
        return lambda tokens: project(torch.embedding(codes, tokens + offsets).flatten(1))

    def scores(self, head_outputs: Tensor) -> Tensor:
        with _in_float32(head_outputs):
            logits = torch.bmm(self._queries(head_outputs.flatten(0, -2)), self._keys().mT)
        return logits.transpose(0, 1).view(*head_outputs.shape[:-1], self.codebooks, -1)

    def _cross_entropy(self, states: Tensor, targets: Tensor) -> Tensor:
        head_outputs = self.heads(states)
        with _in_float32(head_outputs):
            return code_cross_entropy(self._queries(head_outputs), self._keys(), targets.T)

    # A query times a key is minus half the squared distance times the precision, apart from a term that all share.

    def _queries(self, head_outputs: Tensor) -> Tensor:
        """[N, outputs] to [K, N, code_width + 1]."""
        outputs = head_outputs.float().reshape(-1, self.codebooks, self.code_width + 1).transpose(0, 1)
        vectors, log_precisions = outputs.split_with_sizes([self.code_width, 1], 2)
        precisions = log_precisions.clamp(max=MAX_LOG_PRECISION).exp()
        return torch.cat([precisions * vectors, precisions], 2)

    def _keys(self) -> Tensor:
        """[K, size, code_width + 1]"""
        codes = self.codes[:, : self.codebook_size].float()
        return torch.cat([codes, -0.5 * codes.square().sum(2, keepdim=True)], 2)


def _in_float32(like: Tensor) -> AbstractContextManager[Any]:
    """Turn autocast off, because near codes differ by less than 16 bits can hold."""
    if not torch.is_autocast_enabled(like.device.type):
        return nullcontext()  # This is entered at every decoding step, and autocast is slow to enter.
    return torch.autocast(like.device.type, enabled=False)


@cache
def _subclass_of_both(custom: type, variant: type) -> type:
    """`custom`, put on top of a family's `variant` of the model. So one plain subclass serves every family."""
    own_variant = next(base for base in custom.__mro__ if is_built_in(base))
    if own_variant is variant:
        return custom
    if own_variant is not LanguageModel:
        raise UserError(
            f"model._target_: {custom.__name__} is a {own_variant.__name__}, which this model family does not use. "
            f"Make it a subclass of audiotrain.nn.{variant.__name__}."
        )
    return type(custom.__name__, (custom, variant), {"__module__": custom.__module__, "stands_for": custom})


def _shared_spec(noun: str, modules: Sequence[nn.Module], base: type[Rebuildable]) -> Spec:
    specs = [module.spec() for module in modules if isinstance(module, base)]
    if len(specs) < len(modules) or any(spec != specs[0] for spec in specs):
        raise UserError(
            f"The model's {noun} are not all of one subclass of audiotrain.nn.{base.__name__} with the same arguments, "
            "so it cannot be stored. Choose one class by its _target_, and let that differ by its `layer`."
        )
    return specs[0]
