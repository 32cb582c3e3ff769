# @package _global_
# The stock model.
