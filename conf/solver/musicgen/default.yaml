# @package _global_
# The settings of AudioCraft's file of this name, for solver files that were written on top of it.
defaults:
  - _self_
  - override /schedule: constant

autocast_dtype: float16
dataset:
  batch_size: 128
  train: {merge_text_p: 0.25, drop_desc_p: 0.5, drop_other_p: 0.5, other_p_keeps: true}
optim:
  epochs: 200
  updates_per_epoch: 2000
  lr: 1e-4
  adam: {weight_decay: 0.1}
  ema: {use: false}
