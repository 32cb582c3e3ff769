# @package _global_
# tts/voice's own model, trained for longer and with less dropout, since this corpus is large for it.
defaults:
  - tts/voice
  - _self_

speech: {base: aligner, language: en}
datasource: {valid_fraction: 0.01, clean: false, guess: {language: false}}
transformer_lm: {dim: 128, num_layers: 3, dropout: 0.05}
conditioners:
  description:
    phones: {dim: 128, dropout: 0.05}
classifier_free_guidance: {training_dropout: 0.02}
dataset: {batch_size: 32, micro_batch_size: 32}
optim: {steps: 3000, lr: 3e-3}
schedule:
  cosine: {warmup: 100}
valid: {every_steps: 500}
checkpoint: {every_steps: 500}
generate: {every_steps: 0}
