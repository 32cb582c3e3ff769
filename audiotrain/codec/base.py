"""The `Codec` interface, stereo over a mono codec, and the checks that a plug-in codec must pass."""

import hashlib
import json
import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from audiotrain.utils.errors import UserError, first_line
from audiotrain.utils.rebuildable import Rebuildable, check_settings, load_weights


class Codec(Rebuildable):
    """A frozen mono codec: from audio to K streams of tokens, and back.

    A subclass sets `sample_rate`, `hop`, `codebooks` and `codebook_size`, and writes `encode` and `decode`:

        @audiotrain.register("codec", "pcm")
        class Pcm(audiotrain.Codec):
            def __init__(self, levels: int = 256):
                super().__init__()
                self.sample_rate = 8000
                self.hop = 4
                self.codebooks = 4
                self.codebook_size = levels

            def encode(self, audio):
                levels = (audio.clamp(-1, 1) + 1) / 2 * (self.codebook_size - 1)
                return levels.round().long().unflatten(1, (-1, self.hop)).mT

            def decode(self, tokens):
                return tokens.mT.flatten(1) / (self.codebook_size - 1) * 2 - 1

    A stored model keeps the codec's kind, `settings()` and `state_dict()`. So the constructor takes plain values and
    builds only the shape, and all that is loaded or learnt lives in parameters and buffers. Pretrained weights are
    loaded in `create`, and a codec that learns from the training audio has a `fit`.

    The codec is frozen as soon as it is built. Its frozen parts always stay in evaluation mode.
    """

    sample_rate: int
    hop: int  # Samples per frame.
    codebooks: int  # K, the number of tokens per frame.
    codebook_size: int  # Tokens lie in range(codebook_size). At most 65,535.
    context: int = 0  # Frames of context per side that a chunk needs to encode as the whole clip would.
    encodes_in_threads: bool = False  # Whether `encode` is thread-safe, and too light to fill the cores alone.
    independent_codebooks: bool = False  # False for residual codebooks, where each refines the previous ones.
    # How the names of the weights begin that only `decode` uses. Fine-tuning these leaves every token as it is.
    decoder_weights: tuple[str, ...] = ()
    # Of those, the layers before the upsampling to audio. A fine-tune without a discriminator trains only these.
    frame_decoder_weights: tuple[str, ...] = ()

    # Of a codec that was loaded, as for an `AudioLM`: the published models that it is made from, and its own history.
    sources: dict[str, str]
    origin: dict[str, Any]

    @classmethod
    def create(cls, **options: Any) -> Self:
        """The codec for a new run: `codec=KIND codec.x=1` calls `create(x=1)`. Load pretrained weights here."""
        return cls(**options)

    @abstractmethod
    def encode(self, audio: Tensor) -> Tensor:
        """[B, T * hop] float32 samples to [B, K, T] int64 tokens. Rows must not affect each other."""

    @abstractmethod
    def decode(self, tokens: Tensor) -> Tensor:
        """[B, K, T] int64 tokens to [B, T * hop] float32 samples."""

    def fit(self, excerpts: Iterable[Tensor]) -> None:
        """Optional: learn from 1-D excerpts of the training audio, each a whole number of frames long.

        It is called once, before anything is encoded. To learn by gradients, call `self.requires_grad_()` first.
        """

    def code_vectors(self) -> Tensor | None:
        """Optional: [K, codebook_size, D], the vector that each token stands for.

        The language model's embeddings start from these, or at random where there are none.
        """
        return None

    @property
    def needs_fitting(self) -> bool:
        return type(self).fit is not Codec.fit and not self.origin

    @property
    def frame_rate(self) -> float:
        return self.sample_rate / self.hop

    @property
    def bit_rate(self) -> float:
        """In bits a second, for one channel."""
        return self.codebooks * self.frame_rate * math.log2(self.codebook_size)

    def fingerprint(self) -> str:
        """A hash of everything that determines the tokens. It is part of the token cache's keys."""
        return fingerprint_of(self.token_weights(), [self.kind, self.settings()])

    def token_weights(self) -> dict[str, Tensor]:
        """The state dict without the decoder's weights."""
        return {name: tensor for name, tensor in self.state_dict().items() if not name.startswith(self.decoder_weights)}

    @torch.no_grad()
    def round_trip(self, samples: np.ndarray) -> tuple[Tensor, np.ndarray]:
        """The [K, T] tokens of mono samples at the codec's rate, and as many samples decoded from those."""
        if samples.ndim != 1 or not len(samples) or samples.dtype.kind != "f":
            raise UserError(
                f"round_trip takes a 1-D array of floats from -1 to 1, and not {samples.dtype} of the shape "
                f"{list(samples.shape)}. Give each channel by itself."
            )
        device = next(iter(self.state_dict().values()), torch.zeros(())).device
        audio = F.pad(torch.tensor(samples, dtype=torch.float32, device=device), (0, -len(samples) % self.hop))
        tokens = self.encode(audio[None])
        return tokens[0], self.decode(tokens)[0, : len(samples)].cpu().numpy()

    def freeze(self) -> Self:
        return self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        super().train(False)
        for part in list(self.modules())[1:]:
            if mode and {weight.requires_grad for weight in part.parameters()} == {True}:
                part.train()
        return self

    def _after_init(self) -> None:
        self.sources, self.origin = {}, {}
        self.freeze()


class TrainableCodec(Codec):
    """An encoder, residual codebooks and a decoder, all of which `solver=compression` can train.

    `encode` must quantise `to_latents` with each codebook in turn, to the nearest code vector, and `decode` must give
    `from_latents` the sum of the tokens' vectors. A subclass also sets `decoder_weights`.
    """

    predicts_audio: bool = True  # False if the networks read and predict `features` of the audio instead.

    def features(self, audio: Tensor) -> Tensor:
        """What the encoder reads and the decoder must predict, from [B, T * hop] samples."""
        return audio

    @abstractmethod
    def to_latents(self, features: Tensor) -> Tensor:
        """The encoder's [B, T, D] output, with gradients."""

    @abstractmethod
    def from_latents(self, latents: Tensor) -> Tensor:
        """The decoder's prediction of the features, with gradients."""

    @abstractmethod
    def code_vectors(self) -> Tensor:
        """[K, codebook_size, D]."""

    @abstractmethod
    def set_code_vectors(self, vectors: Tensor) -> None:
        """Copy [K, codebook_size, D] vectors into the codebooks, which are buffers."""


def fingerprint_of(weights: Mapping[str, Tensor], settings: Any = None) -> str:
    """A hash of plain settings and of the weights' bytes, taken in the order of the weights' names."""
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for name in sorted(weights):
        flat = weights[name].detach().cpu().contiguous().reshape(-1)
        digest.update(flat.view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]


def encode_channels(codec: Codec, audio: Tensor) -> Tensor:
    """[B, channels, samples] to [B, K * channels, T]. The streams alternate: left 1, right 1, left 2, ..."""
    tokens = codec.encode(audio.flatten(0, 1))
    return tokens.unflatten(0, audio.shape[:2]).transpose(1, 2).flatten(1, 2)


def decode_channels(codec: Codec, tokens: Tensor) -> Tensor:
    """One clip's [K * channels, T] tokens to [samples], or to [2, samples]."""
    by_channel = tokens.unflatten(0, (codec.codebooks, -1)).transpose(0, 1)
    return codec.decode(by_channel).squeeze(0)


# Checking a plug-in codec on a short signal, so that a mistake in the codec is reported before any work is done.

MAX_CODEBOOK_SIZE = 65_535  # The token cache holds 16 bits.
MINIMUM_SIZES = {"sample_rate": 1, "hop": 1, "codebooks": 1, "codebook_size": 1, "context": 0}
SIGNAL_ROWS = 2
SIGNAL_FRAMES = 25


@torch.no_grad()
def check_codec(codec: Codec) -> None:
    """Raise a `UserError` unless a codec on the CPU meets the contract of `Codec`. The codec is left frozen.

    Call this once the codec has its weights: after `create`, and any `fit`.
    """
    check_sizes(codec)
    codec.freeze()
    for name, tensor in codec.state_dict().items():
        if tensor.isnan().any():
            raise UserError(f"The codec {type(codec).__name__} has NaN in {name}. Look for 0 / 0 where that is set.")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        audio = 0.2 * torch.randn(SIGNAL_ROWS, SIGNAL_FRAMES * codec.hop)
        tokens, decoded = _round_trip(codec, audio)
        vectors = codec.code_vectors()
        if vectors is not None:
            method, axes = f"{type(codec).__name__}.code_vectors", "[codebooks, codebook_size, D]"
            if not isinstance(vectors, Tensor) or vectors.ndim != 3:
                raise UserError(f"{method} must return None or a tensor of shape {axes}.")
            shape = [codec.codebooks, codec.codebook_size, vectors.shape[2]]
            _check_tensor(method, vectors, axes, shape, torch.float32)
        _check_rebuilding(codec, audio, tokens, decoded)


def check_sizes(codec: Codec) -> None:
    """The part of `check_codec` that a codec must pass before it is fitted."""
    name = type(codec).__name__
    for attribute, minimum in MINIMUM_SIZES.items():
        if not hasattr(codec, attribute):
            raise UserError(f"The codec {name} has no {attribute}. Set self.{attribute} in its constructor.")
        value = getattr(codec, attribute)
        if type(value) is not int or value < minimum:
            raise UserError(f"The codec {name} has {attribute}={value!r}. It must be an int, {minimum} or more.")
    if codec.codebook_size > MAX_CODEBOOK_SIZE:
        raise UserError(
            f"The codec {name} has codebook_size={codec.codebook_size}, and cached tokens have 16 bits. "
            f"Use at most {MAX_CODEBOOK_SIZE}, with more codebooks if need be."
        )


def _round_trip(codec: Codec, audio: Tensor) -> tuple[Tensor, Tensor]:
    """Encode and decode [B, samples] of audio, and check both results."""
    name = type(codec).__name__
    torch.default_generator.manual_seed(0)  # A codec that draws random numbers must draw the same in each call.
    with _as_user_error(f"{name}.encode fails on audio of shape {list(audio.shape)}", "It must take [B, T * hop]."):
        tokens = codec.encode(audio)
    token_shape = [SIGNAL_ROWS, codec.codebooks, SIGNAL_FRAMES]
    _check_tensor(f"{name}.encode", tokens, "[B, codebooks, T]", token_shape, torch.int64)
    if tokens.min() < 0 or tokens.max() >= codec.codebook_size:
        raise UserError(
            f"{name}.encode returns tokens from {int(tokens.min())} to {int(tokens.max())}. "
            f"With codebook_size={codec.codebook_size} they must be from 0 to {codec.codebook_size - 1}."
        )

    with _as_user_error(f"{name}.decode fails on tokens of shape {token_shape}", "It must take [B, codebooks, T]."):
        decoded = codec.decode(tokens)
    _check_tensor(f"{name}.decode", decoded, "[B, T * hop]", list(audio.shape), torch.float32)
    if not decoded.isfinite().all():
        raise UserError(f"{name}.decode returns samples that are NaN or infinite. They must be finite.")
    return tokens, decoded


def _check_tensor(method: str, result: Any, axes: str, shape: list[int], dtype: torch.dtype) -> None:
    if not isinstance(result, Tensor):
        raise UserError(f"{method} returns a value of type {type(result).__name__}. It must return a tensor, {axes}.")
    if list(result.shape) != shape:
        raise UserError(f"{method} returns the shape {list(result.shape)}. It must return {axes}, here {shape}.")
    if result.dtype != dtype:
        raise UserError(f"{method} returns {result.dtype}. It must return {dtype}.")


def _check_rebuilding(codec: Codec, audio: Tensor, tokens: Tensor, decoded: Tensor) -> None:
    """Rebuild the codec as loading a model would, and check that the copy behaves the same."""
    name = type(codec).__name__
    settings = codec.settings()
    check_settings(type(codec), settings)
    failure = f"{name}(**settings) with the same state_dict does not rebuild the codec"
    advice = (
        "settings() must hold all of the constructor's arguments, and weights must be parameters or buffers, "
        "to which the constructor gives their final shapes."
    )
    with _as_user_error(failure, advice):
        rebuilt = type(codec)(**settings)
        load_weights(rebuilt, codec.state_dict())

    for attribute in MINIMUM_SIZES:
        if getattr(rebuilt, attribute, None) != getattr(codec, attribute):
            raise UserError(f"{failure}: its {attribute} differs. {advice}")
    rebuilt_tokens, rebuilt_decoded = _round_trip(rebuilt, audio)
    if not torch.equal(rebuilt_tokens, tokens):
        raise UserError(f"{failure}: it gives other tokens. {advice}")
    if not torch.allclose(rebuilt_decoded, decoded, atol=1e-4):
        raise UserError(f"{failure}: it decodes to other audio. {advice}")


@contextmanager
def _as_user_error(failure: str, advice: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # A plug-in's code may raise anything.
        raise UserError(f"{failure}: {first_line(error)}. {advice}") from error


# Decoding in chunks of bounded size

LOOKAHEAD = 8  # Frames. Every built-in codec's decoder looks less far ahead than this.
MAX_RUNS = 1000  # More buffered runs are concatenated, since a tensor takes far more memory than one frame's tokens.


def decode_stream(codec: Codec, runs: Iterable[Tensor], frames: int) -> Iterator[tuple[Tensor, np.ndarray]]:
    """Regroup [K, any] runs of tokens, and yield each chunk of `frames` with its samples."""
    decoder = ChunkDecoder(codec)
    for run in runs:
        decoder.add(run)
        yield from decoder.read(frames)
    yield from decoder.read(frames, is_end=True)


class ChunkDecoder:
    """Decodes each chunk with its neighbours' edges, and fades into it from the one before so that no seam clicks."""

    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self._runs: list[Tensor] = []  # Some history, and then the pending frames.
        self._history_frames = 0
        self._pending_frames = 0
        self._overlap = np.zeros(0, np.float32)  # The next frame's samples, as decoded with the chunk before it.

    def add(self, tokens: Tensor) -> None:
        """Buffer [K, N] more tokens."""
        self._runs.append(tokens)
        self._pending_frames += tokens.shape[1]
        if len(self._runs) > MAX_RUNS:
            self._runs = [torch.cat(self._runs, 1)]

    def pending_tokens(self) -> Tensor:
        """The [K, T] tokens that are not yet read."""
        return torch.cat(self._runs, 1)[:, self._history_frames :]

    def read(self, frames: int, is_end: bool = False) -> Iterator[tuple[Tensor, np.ndarray]]:
        """The tokens and samples of each chunk of `frames` that is buffered along with the decoder's lookahead.

        With `is_end`, the remaining frames follow as a last chunk, which may be a little longer than the others.
        """
        while self._pending_frames > frames + LOOKAHEAD:
            yield self._decode(frames)
        if is_end and self._pending_frames:
            yield self._decode(self._pending_frames)

    def _decode(self, frames: int) -> tuple[Tensor, np.ndarray]:
        hop = self._codec.hop
        tokens = torch.cat(self._runs, 1)
        start = self._history_frames
        stop = start + frames
        decoded = decode_channels(self._codec, tokens[:, : stop + LOOKAHEAD])
        samples = decoded[..., start * hop :].cpu().numpy()
        fade_from(self._overlap, samples)

        self._overlap = samples[..., frames * hop : (frames + 1) * hop]
        self._history_frames = min(stop, max(self._codec.context, LOOKAHEAD))
        self._runs = [tokens[:, stop - self._history_frames :]]
        self._pending_frames -= frames
        return tokens[:, start:stop], samples[..., : frames * hop]


def fade_from(overlap: np.ndarray, samples: np.ndarray) -> None:
    """Cross-fade from `overlap` into the start of `samples`, in place."""
    length = overlap.shape[-1]
    fade = np.linspace(0, 1, length, dtype=np.float32)
    samples[..., :length] = overlap + fade * (samples[..., :length] - overlap)
