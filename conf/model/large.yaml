# @package _global_
# MusicGen large, of the 3.3B class.
transformer_lm: {dim: 2048, num_layers: 48, num_heads: 32}
dataset: {micro_batch_size: auto}
