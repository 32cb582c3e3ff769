# @package _global_
# A melody, as well as the solver's text encoder.
conditioners:
  melody: {use: true}
