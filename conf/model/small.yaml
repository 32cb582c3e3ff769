# @package _global_
# The size of MusicGen small (300M). The micro-batch is chosen for a GPU with 24 GB.
transformer_lm: {dim: 1024, num_layers: 24, num_heads: 16}
dataset: {micro_batch_size: 4}
