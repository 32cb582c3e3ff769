# @package _global_
# A small transformer that grows with the amount of training audio.
transformer_lm:
  dim: ${by_minutes:128,128,128,192,256}
  num_layers: ${by_minutes:2,3,3,4,6}
  num_heads: 4
