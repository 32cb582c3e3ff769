run_dir: mini
resume_from: null
from_checkpoint: null
seed: 2036
solver:
  _target_: audiotrain.plugins.compression.solver.CompressionSolver
  rvq:
    n_q: 4
    bins: 16
    decay: 0.95
    kmeans_iters: 15
    dead_code_share: 0.1
    commitment_weight: 0.05
datasource:
  train: songs
  valid: null
  evaluate: null
  generate: null
  weights: null
  valid_fraction: 0.05
  layout: null
  columns: null
  text_column: null
  encoding: null
  default_caption: null
  guess:
    files: true
    tables: true
    splits: true
    speakers: null
    language: true
  label:
    use: true
    asr: null
    script: null
  trim_silence: true
  clean: false
  min_duration: 0.1
  max_duration: null
  max_dropped: 0.5
  min_total_duration: 0
  allow_change: false
  minutes: 0.2
  max_sample_rate: null
  max_channels: null
dataset:
  batch_size: 4
  micro_batch_size: 64
  segment_duration: 0.2
  num_workers: null
  sample_on_duration: true
  sample_on_weight: true
  train:
    merge_text_p: 0.75
    drop_desc_p: 0.25
    drop_other_p: 0.25
    other_p_keeps: false
  valid:
    num_samples: 2
  generate:
    num_samples: 1
cache:
  use: true
  path: null
  variants: 1
augment:
  speeds:
  - 0.8
  - 0.84
  - 0.89
  - 0.92
  - 0.94
  - 0.97
  - 1.0
  - 1.0
  - 1.0
  - 1.03
  - 1.06
  - 1.09
  - 1.12
  - 1.19
  - 1.26
  transforms:
    shift: null
    gain:
      _target_: audiotrain.data.augment.Gain
      p: 1.0
      db: 6.0
    noise:
      _target_: audiotrain.data.augment.Noise
      p: 0.0
      min_snr_db: 35.0
      max_snr_db: 50.0
    filter:
      _target_: audiotrain.data.augment.Filter
      p: 0.0
      max_highpass_hz: 120.0
      min_lowpass_hz: 6000.0
init_from: null
continue_from: null
plugins: []
lora:
  rank: 0
  alpha: null
  base_dtype: float32
freeze: null
start_from_codes: true
compression_model_checkpoint: facebook/encodec_32khz
codec:
  _target_: audiotrain.codec.pretrained.Encodec.from_pretrained
  checkpoint: facebook/encodec_32khz
sample_rate: null
channels: 1
model:
  _target_: audiotrain.plugins.compression.settings.mini
  block:
    _target_: null
  attention:
    _target_: null
  codebooks: 4
  codebook_size: 16
  dimensions: 8
  width: 16
losses: {}
codebooks_pattern:
  modeling: null
  delay:
    delays: null
transformer_lm:
  dim: 128
  num_layers: 3
  num_heads: 4
  hidden_scale: 4
  dropout: 0.0
  checkpointing: false
  rotary: false
  progress: false
conditioners:
  description:
    model: t5
    t5:
      name: google-t5/t5-base
      word_dropout: 0.3
    builtin:
      dim: 128
      num_layers: 1
      num_heads: 4
      max_words: 8192
      word_dropout: 0.0
    transcript:
      dim: 256
      num_layers: 4
      num_heads: 4
    phones:
      dim: 128
      num_layers: 3
      dropout: 0.2
  labels:
    names: null
    dropout: 0.25
  beat:
    use: false
    dropout: 0.15
  melody:
    use: false
    place: auto
    dropout: 0.2
speech:
  language: null
  phonemes: false
  base: false
  lexicon: null
  end_token: true
  length_jitter: 0.05
  ctc_weight: 0.0
  input_noise: 0.7
classifier_free_guidance:
  training_dropout: 0.3
  inference_coef: 3.0
optim:
  _target_: null
  optimizer: muon
  lr: 0.004
  steps: 4
  epochs: 1
  updates_per_epoch: 450
  patience: null
  max_norm: 1.0
  max_skipped: 10
  adam:
    betas:
    - 0.9
    - 0.95
    eps: 1.0e-08
    weight_decay: 0.01
  ema:
    use: true
    decay: 0.95
    updates: 1
    device: auto
schedule:
  _target_: null
  lr_scheduler: cosine
  cosine:
    warmup: 1
    lr_min_ratio: 0.0
    cycle_length: 1.0
    start: 0
autocast: false
autocast_dtype: auto
compile: false
profile: false
valid:
  every_steps: 100
checkpoint:
  every_steps: 200
  every_minutes: 15
  keep_last: 3
  check_disk: true
logging:
  every_steps: 1
  log_tensorboard: false
loggers: {}
evaluate:
  every_steps: 0
  num_samples: 32
  metrics: null
  scorer: laion/clap-htsat-unfused
  asr: openai/whisper-base
generate:
  every_steps: 0
  prompts: null
  lm:
    use_sampling: true
    temp: 1.0
    top_k: 250
    top_p: 0.0
    gen_duration: null
deadlock:
  use: false
  timeout: 600
fsdp:
  use: false
trainer:
  accelerator: cpu
  devices: auto
callbacks:
  precision:
    _target_: audiotrain.training.callbacks.optimization.Precision
    autocast: false
    dtype: auto
  schedule:
    _target_: audiotrain.training.callbacks.schedule.CosineSchedule
    lr: 0.004
    scheduler: cosine
    warmup: 1
    lr_min_ratio: 0.0
    cycle_length: 1.0
    start: 0
  clipping:
    _target_: audiotrain.training.callbacks.optimization.Clipping
    max_norm: 1.0
    max_skipped: 10
  ema:
    _target_: audiotrain.training.callbacks.optimization.EMA
    use: true
    decay: 0.95
    updates: 1
    device: auto
  timing:
    _target_: audiotrain.training.callbacks.diagnostics.Timing
    every_steps: 1
  validation:
    _target_: audiotrain.training.callbacks.run.Validation
    every_steps: 100
  reporting:
    _target_: audiotrain.training.callbacks.run.Reporting
    every_steps: 1
  patience:
    _target_: audiotrain.training.callbacks.run.Patience
    validations: null
  checkpoints:
    _target_: audiotrain.training.callbacks.run.Checkpoints
    every_steps: 200
    every_minutes: 15
    keep_last: 3
  samples:
    _target_: audiotrain.training.callbacks.samples.Samples
    every_steps: 0
    duration: null
    seed: 2036
  evaluation:
    _target_: audiotrain.training.callbacks.samples.Evaluation
    every_steps: 0
    clips: 32
    scorer: laion/clap-htsat-unfused
    asr: openai/whisper-base
    metrics: null
  profiling:
    _target_: audiotrain.training.callbacks.diagnostics.Profiling
    use: false
  watchdog:
    _target_: audiotrain.training.callbacks.diagnostics.Watchdog
    use: false
    timeout: 600
rvq:
  n_q: 4
  bins: 16
  decay: 0.95
  kmeans_iters: 15
  dead_code_share: 0.1
  commitment_weight: 0.05
