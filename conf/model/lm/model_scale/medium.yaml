# @package _global_
# AudioCraft's name for model=medium.
defaults:
  - /model/medium
