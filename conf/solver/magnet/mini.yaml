# @package _global_
# A masked model in minutes on a CPU, with the built-in codec and text encoder. It downloads nothing.
defaults:
  - /solver/musicgen/mini
  - _self_

solver: {_target_: audiotrain.plugins.magnet.solver.MagnetSolver}
model:
  _target_: audiotrain.plugins.magnet.model.Magnet
  conv_context: 7
  first_stage_prob: 0.4
  gap_prob: 0.25
  decoding_steps: [16, 4, 2, 2]
  order_noise: 10
  anneal_temp: false
codebooks_pattern: {modeling: parallel}
