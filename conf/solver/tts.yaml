# @package _global_
# Text to speech: the same transformer with rotary and progress positions, an end token and speaker embeddings.
defaults:
  - /model: small
  - _self_

transformer_lm: {rotary: true, progress: true, dropout: 0.1}
conditioners:
  description: {model: transcript}
  labels: {dropout: 0.1}
classifier_free_guidance: {training_dropout: 0.1, inference_coef: 2.5}
dataset:
  batch_size: 32
  segment_duration: 20
  sample_on_duration: false
cache: {variants: 3}
optim:
  # Learning to read takes many more passes than music does.
  updates_per_epoch: ${by_start:${by_passes:100,200,2000},${by_passes:100,100,1000}}
  optimizer: muon
  lr: ${by_start:5e-4,1e-4,5e-4}
valid:
  every_steps: ${by_start:${by_passes:25,50,500},${by_passes:10,10,100}}
generate:
  lm: {temp: 0.8, top_k: 40}
