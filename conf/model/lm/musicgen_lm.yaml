# @package _global_
# AudioCraft's solvers name this file. Its size is model/lm/model_scale.
defaults:
  - /model/lm/model_scale: small
