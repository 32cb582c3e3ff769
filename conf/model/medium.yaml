# @package _global_
# The size of MusicGen medium (1.5B).
transformer_lm: {dim: 1536, num_layers: 48, num_heads: 24}
dataset: {micro_batch_size: auto}
