# @package _global_
# The masked model, on the same clips and tokens as folk.yaml.
defaults:
  - magnet/mini
  - _self_

dataset: {segment_duration: 6, batch_size: 6}
cache: {variants: 1}
optim: {steps: 3000}
valid: {every_steps: 500}
checkpoint: {every_steps: 500}
generate: {every_steps: 1000}
