# @package _global_
defaults:
  - tts
  - _self_
  - override /codec: dac_44khz  # Its licence, like the dataset's, permits commercial use.

# 24 hours of speech are too few for the default size, model=small.
transformer_lm: {dim: 512, num_layers: 12, num_heads: 8}
datasource: {valid_fraction: 0.02}
dataset: {segment_duration: 11, micro_batch_size: 16}
optim: {steps: 60000, lr: 1e-3}
valid: {every_steps: 1000}
checkpoint: {every_steps: 1000}
generate: {every_steps: 5000}
