"""Stereo with a mono codec. Each channel is coded alone, and the streams alternate: left 1, right 1, left 2, ..."""

from torch import Tensor

from audiotrain.codec.base import Codec


def encode_channels(codec: Codec, audio: Tensor) -> Tensor:
    """[B, channels, samples] to [B, K * channels, T]."""
    tokens = codec.encode(audio.flatten(0, 1))
    return tokens.unflatten(0, audio.shape[:2]).transpose(1, 2).flatten(1, 2)


def decode_channels(codec: Codec, tokens: Tensor) -> Tensor:
    """One clip's [K * channels, T] tokens to [samples], or to [2, samples]."""
    by_channel = tokens.unflatten(0, (codec.codebooks, -1)).transpose(0, 1)
    return codec.decode(by_channel).squeeze(0)
