# @package _global_
# Synthesised tunes for trying things out, with captions such as "flute, D major, 120 bpm".
datasource:
  train: //demo
