# @package _global_
defaults:
  - musicgen/mini
  - _self_

# Clips start on a beat and are trained on whole, so a frame's position and the tempo say where the beats fall.
transformer_lm: {rotary: false}
dataset: {segment_duration: 6}
cache: {variants: 1}
optim: {steps: 4000}
valid: {every_steps: 250}
checkpoint: {every_steps: 500}
generate:
  every_steps: 1000
  lm: {temp: 0.9, top_k: 50}
