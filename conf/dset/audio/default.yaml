# @package _global_
# No data: give yours with dset=PATH. AudioCraft's solver files refer to this file by name.
