# @package _global_
# No text encoder, and so no classifier-free guidance.
conditioners:
  description: {model: null}
classifier_free_guidance: {training_dropout: 0.0, inference_coef: 1.0}
