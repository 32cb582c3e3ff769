# @package _global_
# The size of MusicGen large (3.3B).
transformer_lm: {dim: 2048, num_layers: 48, num_heads: 32}
dataset: {micro_batch_size: auto}
