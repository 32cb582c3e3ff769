# @package _global_
# A small transformer that grows with the amount of training audio, unless it starts from the base voice.
transformer_lm:
  dim: ${if_base:128,${by_minutes:128,128,128,192,256}}
  num_layers: ${if_base:3,${by_minutes:2,3,3,4,6}}
  num_heads: 4
