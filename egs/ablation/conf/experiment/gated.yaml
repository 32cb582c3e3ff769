# @package _global_
model:
  attention: {_target_: ideas.GatedAttention}
