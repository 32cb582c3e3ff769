# @package _global_
# The recipe that MusicGen was published with, made for 32 GPUs. On fewer, gradients accumulate.
defaults:
  - /solver/musicgen/default
  - /model: lm/musicgen_lm
  - _self_

dataset: {batch_size: 192, sample_on_weight: false, sample_on_duration: false}
optim:
  epochs: 500
  optimizer: dadam
  lr: 1
  ema: {use: true}
schedule:
  lr_scheduler: cosine
  cosine: {warmup: 4000}
deadlock: {use: true}
