# @package _global_
# For trying a full recipe on a CPU or a small GPU.
transformer_lm: {dim: 256, num_layers: 4, num_heads: 4}
dataset: {micro_batch_size: 4}
