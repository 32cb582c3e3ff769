# @package _global_
# The recipe that MusicGen was published with, made for 32 GPUs. With fewer, gradients are accumulated.
defaults:
  - /solver/musicgen/default
  - /model: lm/musicgen_lm
  - _self_
  - override /optim: dadam
  - override /schedule: cosine

dataset: {batch_size: 192, sample_on_weight: false, sample_on_duration: false}
optim:
  epochs: 500
  ema: {use: true}
schedule:
  cosine: {warmup: 4000}
deadlock: {use: true}
