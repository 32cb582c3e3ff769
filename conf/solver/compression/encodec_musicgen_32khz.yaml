# @package _global_
# The recipe that MusicGen's codec was published with, made for 8 GPUs. With fewer, gradients are accumulated.
defaults:
  - /solver/compression/default
  - /model: encodec/encodec_large_nq4_s640
