# @package _global_
# A masked model in minutes on a CPU, with the built-in codec and text encoder. It downloads nothing.
defaults:
  - /solver/musicgen/mini
  - _self_

solver: {_target_: audiotrain.plugins.magnet.solver.MagnetSolver}
model:  # MAGNeT's own settings suit a large model. docs/masked.md explains each of these.
  _target_: audiotrain.plugins.magnet.model.Magnet
  conv_context: 7
  first_stage_prob: 0.4
  gap_prob: 0.25
  decoding_steps: [16, 4, 2, 2]
  decoding_span_len: 1
  anneal_temp: false
  order_noise: 10
codebooks_pattern: {modeling: parallel}
optim:  # A step scores about a seventh of its tokens, so the model needs more steps than musicgen/mini.
  updates_per_epoch: ${by_start:${by_passes:75,150,1500},${by_passes:40,100,500}}
