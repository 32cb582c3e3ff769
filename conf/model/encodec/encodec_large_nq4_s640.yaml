# @package _global_
# MusicGen's codec, with 640 samples in a frame. AudioCraft's compression solvers refer to this file by name.
seanet: {ratios: [8, 5, 4, 4]}
