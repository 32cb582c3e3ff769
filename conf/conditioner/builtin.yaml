# @package _global_
# Captions, read by a small encoder that is trained with the model. It downloads nothing.
conditioners:
  description: {model: builtin}
