# @package _global_
# AudioCraft's name for model=tiny.
defaults:
  - /model/tiny
