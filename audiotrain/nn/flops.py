"""The arithmetic in a training step, for working out utilisation."""

from audiotrain.nn.lm import LanguageModel

FLOPS_PER_PRODUCT = 2.0  # A multiplication and an addition.


def forward_flops(
    lm: LanguageModel, rows: int, frames: int, conditioned_rows: int, text: int, prefix: int = 0
) -> float:
    """Matrix products alone, with causal attention at half and rows that skip cross-attention at nothing.

    `text` is the number of states in cross-attention, and `prefix` the number before the first frame.
    """
    dim = lm.config.dim
    scored_steps = frames + lm.delay_pattern.max_delay
    steps = prefix + scored_steps

    self_attention = 4 * steps * dim * dim + steps * steps * dim
    feed_forward = 2 * lm.config.hidden_scale * steps * dim * dim
    block = rows * (self_attention + feed_forward)
    if lm.conditioned:
        cross_attention = 2 * (steps + text) * dim * dim + 2 * steps * text * dim
        block += conditioned_rows * cross_attention

    heads = rows * scored_steps * lm.heads.out_features * dim
    return FLOPS_PER_PRODUCT * (lm.config.num_layers * block + heads)
