# @package _global_
# Captions, read by a frozen, pretrained T5.
conditioners:
  description: {model: t5}
