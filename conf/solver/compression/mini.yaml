# @package _global_
# A 32 kHz codec in minutes on a CPU. It keeps attacks that the spectral codec smears, at the same bit rate.
defaults:
  - /model/mini  # Every config has a language model's size. This solver does not read it.
  - _self_
  - override /optim: muon

solver:
  _target_: audiotrain.plugins.compression.solver.CompressionSolver
  rvq: ${rvq}
model:
  _target_: audiotrain.plugins.compression.settings.mini
  codebooks: ${rvq.n_q}
  codebook_size: ${rvq.bins}
  dimensions: 64  # Of the code vectors.
  width: 256      # Of the encoder and the decoder.
rvq:  # compression.yaml explains these keys. More codebooks sound better, and are harder for a small model to learn.
  n_q: ${by_start:4,null}
  bins: 512
  decay: 0.95
  kmeans_iters: 15
  dead_code_share: 0.1
  commitment_weight: 0.05

autocast: false
conditioners:
  beat: {use: false}
dataset:
  batch_size: 16
  micro_batch_size: 64
  segment_duration: 3
  valid: {num_samples: 32}
augment:  # A few songs use few notes, and other speeds give the codec the rest.
  speeds: [0.8, 0.84, 0.89, 0.92, 0.94, 0.97, 1.0, 1.0, 1.0, 1.03, 1.06, 1.09, 1.12, 1.19, 1.26]
  transforms:
    shift: null
    gain: {db: 6.0}
optim:
  lr: ${by_start:4e-3,1e-3}
  epochs: 1
  updates_per_epoch: ${by_start:${by_passes:30,400,2000},${by_passes:10,100,500}}
  adam: {weight_decay: 0.01}
  ema: {updates: 1, decay: 0.95}
schedule:
  cosine:
    warmup: ${within_run:20}
valid: {every_steps: 100}
checkpoint: {every_steps: 200}
generate: {every_steps: 500}
