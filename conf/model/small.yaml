# @package _global_
# MusicGen small, of the 300M class. It is sized for one 24 GB card.
transformer_lm: {dim: 1024, num_layers: 24, num_heads: 16}
dataset: {micro_batch_size: 4}
