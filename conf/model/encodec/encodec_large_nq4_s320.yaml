# @package _global_
# AudioGen's codec, with 320 samples in a frame. AudioCraft's compression solvers refer to this file by name.
seanet: {ratios: [8, 5, 4, 2]}
