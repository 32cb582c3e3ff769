# @package _global_
# Music that follows a tune as well as a text, with the architecture of MusicGen's melody models.
defaults:
  - /solver/musicgen
  - _self_

conditioners:
  melody: {use: true}
