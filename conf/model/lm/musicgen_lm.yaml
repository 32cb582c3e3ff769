# @package _global_
# AudioCraft's solver files refer to this file by name. They choose the size with model/lm/model_scale.
defaults:
  - /model/lm/model_scale: small
