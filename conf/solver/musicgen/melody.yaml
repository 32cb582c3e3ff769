# @package _global_
# Music from a text and a melody, with the architecture of MusicGen's melody models.
defaults:
  - /solver/musicgen
  - _self_

conditioners:
  melody: {use: true}
