# @package _global_
# AudioCraft's name for model=large.
defaults:
  - /model/large
