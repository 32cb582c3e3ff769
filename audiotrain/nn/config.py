"""The size and the switches of a transformer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TransformerConfig:
    """The defaults are MusicGen's. Speech turns on `rotary` and `progress`."""

    dim: int
    num_layers: int
    num_heads: int
    hidden_scale: int = 4  # The feed-forward layer's width, as a multiple of `dim`.
    dropout: float = 0.0
    rotary: bool = False  # Rotary positions in self-attention, in place of sinusoids added to the input.
    # In cross-attention, frame t of T has the rotary position t / T times the text's length. Each frame then starts
    # out looking at its own part of the text.
    progress: bool = False

    @property
    def head_dim(self) -> int:
        return self.dim // self.num_heads
