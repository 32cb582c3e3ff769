# @package _global_
defaults:
  - tts/mini
  - _self_

# The recordings are at 8 kHz, so a codec at that rate wastes no mel bands on higher frequencies.
codec: {sample_rate: 8000, hop: 160, window: 256, mels: 64, dimensions: 64}
dataset: {segment_duration: 8}
cache: {variants: 3}
speech: {ctc_weight: 1.0}
optim: {steps: 3000}
generate: {every_steps: 3000}
