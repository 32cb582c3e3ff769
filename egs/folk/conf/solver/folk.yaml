# @package _global_
defaults:
  - musicgen/mini
  - _self_

optim: {steps: 3000}
valid: {every_steps: 250}
checkpoint: {every_steps: 500}
generate:
  every_steps: 750
  lm: {temp: 0.9, top_k: 50}
