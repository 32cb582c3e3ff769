# @package _global_
# Trains EnCodec at 32 kHz, on a GPU. With init_from it fine-tunes a codec. The keys have AudioCraft's names.
defaults:
  - /model/mini  # Every config has a language model's size. This solver does not read it.
  - _self_

solver:
  _target_: audiotrain.plugins.compression.solver.CompressionSolver
  rvq: ${rvq}
  balancer: ${balancer}
  adversarial: ${adversarial}
  msstftd: ${msstftd}
model:  # Anything that makes an audiotrain.TrainableCodec. init_from replaces it.
  _target_: audiotrain.plugins.compression.settings.encodec
  sample_rate: ${sample_rate}
  seanet: ${seanet}
  codebooks: ${rvq.n_q}
  codebook_size: ${rvq.bins}
sample_rate: ${by_start:32000,null}

seanet:  # The encoder, and its mirror image, the decoder.
  dimension: 128        # Of the latents and the code vectors.
  n_filters: 64         # Channels in the outermost layer. Each stride doubles them.
  ratios: [8, 5, 4, 4]  # The decoder's strides. Their product is the samples in a frame.
  n_residual_layers: 1
  kernel_size: 7
  residual_kernel_size: 3
  last_kernel_size: 7
  dilation_base: 2
  compress: 2           # How many times narrower a residual layer is inside.
  lstm: 2               # Layers of the LSTM.
  true_skip: true       # If false, a residual layer's shortcut is a convolution.
  causal: false
  pad_mode: constant
rvq:  # The residual vector quantiser.
  n_q: ${by_start:4,null}  # Codebooks. With init_from it is the codec's own, and only a DAC or a Mimi can have another.
  bins: 2048               # Codes in each codebook.
  decay: 0.99              # Of the moving averages that move the codes.
  kmeans_iters: 50         # Rounds of the k-means that initialises the codes.
  dead_code_share: 0.1     # A code is replaced once it is used less than this share of the mean. 0 replaces none.
  commitment_weight: 1.0   # Of the loss that keeps the encoder's output near its codes.

losses:  # A loss of weight 0 is only measured, in validation. Add your own with losses.NAME._target_.
  adv:  # The discriminator's score. With this and feat at 0 there is no discriminator.
    weight: ${if_frozen:0.0,4.0}
  feat:  # The distance between the discriminator's features of the two signals.
    weight: ${if_frozen:0.0,4.0}
  l1:
    _target_: torch.nn.L1Loss
    weight: ${if_frozen:1.0,0.1}
  msspec: {_target_: audiotrain.plugins.compression.losses.MultiScaleMelLoss, weight: 2.0}
  mel: {_target_: audiotrain.plugins.compression.losses.MelLoss, weight: 0.0}
  mrstft: {_target_: audiotrain.plugins.compression.losses.MultiResolutionStftLoss, weight: 0.0}
  sisnr: {_target_: audiotrain.plugins.compression.losses.SiSnrLoss, weight: 0.0}
balancer:
  balance_grads: true  # Make each loss's weight its share of the gradient. If false, a weight multiplies its loss.
  ema_decay: 0.999     # Of the moving averages of the gradients' norms.
  total_norm: 1.0
adversarial:
  every: 1                   # The discriminator learns in one of so many steps.
  warmup: ${by_start:0,200}  # Steps in which the discriminator learns, and the codec does not yet learn from it.
msstftd:  # The multi-scale STFT discriminator.
  filters: 32
  n_ffts: [1024, 2048, 512, 256, 128]
  hop_lengths: [256, 512, 128, 64, 32]
  negative_slope: 0.3

autocast: false
conditioners:
  beat: {use: false}
dataset:
  batch_size: ${by_start:64,8}
  micro_batch_size: 8
  segment_duration: 1
  valid:
    num_samples: ${by_start:512,64}
augment:
  transforms: {shift: null}  # Segments already start anywhere.
optim:
  lr: ${by_start:3e-4,1e-4}
  epochs: ${by_start:200,1}
  updates_per_epoch: ${by_start:2000,${by_passes:1,100,1000}}
  max_norm: null
  adam: {betas: [0.5, 0.9], weight_decay: 0.0}
  ema: {updates: 1}
schedule:
  cosine:
    warmup: ${within_run:${by_start:0,20}}
    lr_min_ratio: ${by_start:1.0,0.0}  # From scratch the rate is constant, so a run can stop or go on at any step.
valid:
  every_steps: ${by_start:2000,100}
checkpoint:
  every_steps: ${by_start:2000,100}
