# @package _global_
# Text to music with MAGNeT's masked model, EnCodec and T5. It can also in-paint and vary a recording.
defaults:
  - /solver/musicgen
  - _self_

solver: {_target_: audiotrain.plugins.magnet.solver.MagnetSolver}
model: {_target_: audiotrain.plugins.magnet.model.Magnet}  # docs/masked.md lists the keys that can go beside it.
codebooks_pattern: {modeling: parallel}
dataset: {segment_duration: 10}
# Guidance and temperature start from these values in each stage, and then fall.
classifier_free_guidance: {inference_coef: 10.0}
generate:
  lm: {temp: 3.0, top_k: 0, top_p: 0.9}
