# @package _global_
# Text to music in minutes on a CPU, with the built-in codec and text encoder. It downloads nothing.
defaults:
  - /model: mini
  - _self_
  - override /codec: spectral
  - override /conditioner: builtin
  - override /optim: muon

transformer_lm: {rotary: true}
dataset:
  batch_size: 8
  segment_duration: 4
  train: {drop_other_p: 0.1}
  valid: {num_samples: 64}
cache: {variants: 3}
classifier_free_guidance: {training_dropout: 0.15}
optim:
  epochs: 1
  updates_per_epoch: ${by_start:${by_passes:30,60,600},${by_passes:15,40,200}}
  lr: ${by_start:6e-3,2e-3,6e-3}
  ema: {updates: 1, decay: 0.98}
schedule:
  cosine:
    warmup: ${within_run:30}
valid:
  every_steps: ${by_passes:3,10,200}
checkpoint: {every_steps: 200}
generate:
  every_steps: 300
  lm: {temp: 0.7, top_k: 20}
