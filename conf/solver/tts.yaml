# @package _global_
# Text to speech that learns the alignment between text and audio by itself. From scratch it needs MANY HOURS of
# speech. For minutes or a few hours of recordings, use tts/voice, or fine-tune a model with init_from.
defaults:
  - /model: small
  - _self_
  - override /conditioner: transcript
  - override /optim: muon

transformer_lm: {rotary: true, progress: true, dropout: 0.1}
conditioners:
  labels: {dropout: 0.1}
classifier_free_guidance: {training_dropout: 0.1, inference_coef: 2.5}
dataset:
  batch_size: ${if_cpu:2,32}
  segment_duration: 20
  sample_on_duration: false
cache: {variants: 3}
optim:
  # Learning the alignment takes many more passes over the data than music does.
  updates_per_epoch: ${by_start:${by_passes:100,200,2000},${by_passes:100,100,${if_cpu:500,1000}}}
  lr: ${by_start:5e-4,1e-4,5e-4}
valid:
  every_steps: ${by_start:${by_passes:25,50,500},${by_passes:10,10,100}}
generate:
  lm: {temp: 0.8, top_k: 40}
