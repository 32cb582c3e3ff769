# @package _global_
# The settings of AudioCraft's file of this name, for solver files that were written on top of it.
defaults:
  - /solver/compression
  - _self_

losses:
  l2: {_target_: torch.nn.MSELoss, weight: 0.0}
augment:
  speeds: [1.0]
  transforms: {gain: null}
