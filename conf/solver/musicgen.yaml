# @package _global_
# Text to music with MusicGen's architecture, EnCodec and T5. It uses the values in defaults/ as they are.
defaults:
  - /model: small
  - _self_
