"""The built-in speech codec: a source-filter vocoder, whose pitch, noise and timbre have codebooks of their own."""

from audiotrain.codec.vocoder.codec import Vocoder

__all__ = ["Vocoder"]
