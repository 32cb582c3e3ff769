# @package _global_
# MusicGen medium, of the 1.5B class.
transformer_lm: {dim: 1536, num_layers: 48, num_heads: 24}
dataset: {micro_batch_size: auto}
