# @package _global_
# Synthesised tunes, captioned like "flute, D major, 120 bpm".
datasource:
  train: //demo
