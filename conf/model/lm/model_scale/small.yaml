# @package _global_
# AudioCraft's name for model=small.
defaults:
  - /model/small
