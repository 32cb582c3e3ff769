# @package _global_
# Text to speech from minutes or hours of recordings, on a CPU. It needs little data because the phonemes are aligned
# with the audio before training, and because it starts from a base voice.
defaults:
  - /model: by_data
  - _self_
  - override /codec: vocoder
  - override /conditioner: phones
  - override /optim: muon

transformer_lm: {rotary: true, hidden_scale: 2, dropout: 0.1}
conditioners:
  description:
    phones:
      dim: ${if_base:128,${by_minutes:128,128,128,192,256}}
      num_layers: 3
      dropout: ${by_minutes:0.2,0.2,0.2,0.15,0.1}
  labels: {dropout: 0.0}
speech:
  base: ${by_minutes:true,true,true,true,aligner}  # Five hours are enough to train a larger model from scratch.
  phonemes: true
  end_token: false
  length_jitter: 0.0
classifier_free_guidance: {training_dropout: 0.05, inference_coef: 1.0}
datasource: {valid_fraction: 0.03, clean: auto, min_total_duration: 10}
dataset:
  batch_size: 24
  micro_batch_size: 24
  segment_duration: 1.6
  valid: {num_samples: 128}
augment: {speeds: [1.0]}
optim:
  epochs: 1
  updates_per_epoch: ${by_start:${by_minutes:600,1000,1500,4000,12000},${by_minutes:${if_base:200,300},500,800,2000,4000}}
  lr: ${by_start:4e-3,${if_base:${by_minutes:5e-4,1e-3,1e-3,2e-3},2e-3},4e-3}  # On minutes, a higher rate makes the base less clear.
  ema: {updates: 1}
schedule:
  cosine:
    warmup: ${within_run:${by_start:50,20}}
valid:
  every_steps: ${by_minutes:100,250}
generate:
  every_steps: 1000
  lm: {temp: 0.0, top_k: 20}
