"""The arithmetic in a training step, for working out utilisation."""

from audiotrain.model.lm import LanguageModel


def forward_flops(lm: LanguageModel, rows: int, frames: int, conditioned_rows: int, text: int) -> float:
    """Matrix products alone, with causal attention at half and rows that skip cross-attention at nothing."""
    size, steps = lm.config, frames + lm.codebooks - 1
    block = rows * steps * size.dim * ((4 + 2 * size.hidden_scale) * size.dim + steps)
    cross = conditioned_rows * 2 * size.dim * (steps * size.dim + text * size.dim + steps * text)
    return 2.0 * (size.num_layers * (block + cross) + rows * steps * lm.codebooks * lm.codebook_size * size.dim)
