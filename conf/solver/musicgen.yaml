# @package _global_
# Text to music with MusicGen's architecture, EnCodec and T5. Its values are the defaults in config.yaml.
defaults:
  - /model: small
  - _self_
