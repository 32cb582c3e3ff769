# @package _global_
# A small solver=tts for a CPU, with the built-in codec. It downloads nothing. To read any text it needs MANY HOURS of
# speech, and on less it learns only a small vocabulary. For minutes or a few hours of recordings, use tts/voice.
defaults:
  - /solver/tts
  - _self_
  - override /model: mini
  - override /codec: spectral

transformer_lm: {dropout: 0.0}
conditioners:
  description:
    transcript: {dim: 128, num_layers: 2}
dataset:
  batch_size: 16
  segment_duration: 12
  valid: {num_samples: 128}
cache: {variants: 6}
optim:
  epochs: 1
  updates_per_epoch: ${by_start:${by_passes:600,400,2000},${by_passes:100,100,400}}
  lr: ${by_start:6e-3,2e-3,6e-3}
  ema: {updates: 1}
schedule:
  cosine:
    warmup: ${within_run:${by_start:50,20}}
generate: {every_steps: 1000}
