# @package _global_
# No data yet: dset=PATH fills it in. AudioCraft solvers name this file.
