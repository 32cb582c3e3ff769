# @package _global_
# The recipe that MusicGen's codec was published with, made for 8 GPUs. With fewer, gradients are accumulated.
defaults:
  - /solver/compression
  - _self_

augment:
  speeds: [1.0]
  transforms: {gain: null}
