# @package _global_
defaults:
  - musicgen/mini
  - _self_

# Each clip starts on a beat and is never cropped, so absolute positions suit it. They also tell the stereo and melody
# models, which train without the beat grid, where beats fall.
transformer_lm: {rotary: false}
dataset: {segment_duration: 6}
cache: {variants: 1}
optim: {steps: 4000}
valid: {every_steps: 250}
checkpoint: {every_steps: 500}
generate:
  every_steps: 1000
  lm: {temp: 0.9, top_k: 50}
