# @package _global_
# Trains in minutes on a CPU.
transformer_lm: {dim: 128, num_layers: 3, num_heads: 4}
dataset: {micro_batch_size: 32}
