# @package _global_
defaults:
  - musicgen/mini
  - _self_

dataset: {segment_duration: 6}
optim: {steps: 2500}
valid: {every_steps: 250}
checkpoint: {every_steps: 500}
generate: {every_steps: 500}
