run_dir: lora
resume_from: null
from_checkpoint: null
seed: 2036
init_from: melody_export
continue_from: null
lora:
  rank: 2
  alpha: null
  base_dtype: float32
freeze: null
start_from_codes: true
compression_model_checkpoint: inherited
sample_rate: null
channels: 1
autocast: true
autocast_dtype: auto
compile: false
profile: false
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
  min_duration: 0.1
  max_duration: null
  max_dropped: 0.5
  allow_change: false
  minutes: null
  max_sample_rate: null
  max_channels: null
dataset:
  batch_size: 4
  micro_batch_size: 32
  segment_duration: 1
  num_workers: null
  sample_on_duration: true
  sample_on_weight: true
  train:
    merge_text_p: 0.75
    drop_desc_p: 0.25
    drop_other_p: 0.1
    other_p_keeps: false
  valid:
    num_samples: 64
  generate:
    num_samples: 2
cache:
  use: true
  path: cache
  variants: 1
augment:
  speeds:
  - 0.9
  - 1.0
  - 1.1
  transforms:
    shift:
      _target_: audiotrain.data.augment.Shift
      p: 1.0
      seconds: 0.02
    gain:
      _target_: audiotrain.data.augment.Gain
      p: 1.0
      db: 4.0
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
transformer_lm:
  _target_: audiotrain.model.config.TransformerConfig
  hidden_scale: inherited
  dropout: 0.0
  checkpointing: false
  rotary: inherited
  progress: inherited
  dim: 16
  num_layers: 1
  num_heads: inherited
conditioners:
  description:
    model: inherited
    t5:
      _target_: audiotrain.model.conditioners.t5.T5Encoder.for_captions
      name: inherited
      word_dropout: 0.3
    builtin:
      _target_: audiotrain.model.conditioners.trained.BuiltinEncoder.for_captions
      dim: 16
      num_layers: inherited
      num_heads: inherited
      max_words: 8192
      word_dropout: 0.0
    transcript:
      _target_: audiotrain.model.conditioners.trained.TranscriptEncoder.for_captions
      dim: inherited
      num_layers: inherited
      num_heads: inherited
    phones:
      _target_: audiotrain.model.conditioners.phones.PhoneEncoder.for_captions
      dim: inherited
      num_layers: inherited
      dropout: 0.2
  labels:
    names: null
    dropout: 0.25
  melody:
    use: inherited
    place: inherited
    dropout: 0.2
speech:
  language: null
  phonemes: inherited
  lexicon: null
  end_token: inherited
  length_jitter: 0.05
  ctc_weight: 0.0
  input_noise: 0.7
classifier_free_guidance:
  training_dropout: 0.15
  inference_coef: 3.0
optim:
  steps: 6
  epochs: 1
  updates_per_epoch: 200
  patience: null
  optimizer: muon
  lr: 0.006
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
    decay: 0.98
    updates: 1
    device: auto
schedule:
  lr_scheduler: cosine
  cosine:
    warmup: 2
    lr_min_ratio: 0.0
    cycle_length: 1.0
valid:
  every_steps: 2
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
    temp: 0.7
    top_k: 20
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
  max_steps: 3
callbacks:
  precision:
    _target_: audiotrain.training.callbacks.precision.Precision
    autocast: true
    dtype: auto
  schedule:
    _target_: audiotrain.training.callbacks.schedule.CosineSchedule
    lr: 0.006
    scheduler: cosine
    warmup: 2
    lr_min_ratio: 0.0
    cycle_length: 1.0
  clipping:
    _target_: audiotrain.training.callbacks.clipping.Clipping
    max_norm: 1.0
    max_skipped: 10
  ema:
    _target_: audiotrain.training.callbacks.ema.EMA
    use: true
    decay: 0.98
    updates: 1
    device: auto
  timing:
    _target_: audiotrain.training.callbacks.timing.Timing
    every_steps: 1
  validation:
    _target_: audiotrain.training.callbacks.validation.Validation
    every_steps: 2
  reporting:
    _target_: audiotrain.training.callbacks.reporting.Reporting
    every_steps: 1
  patience:
    _target_: audiotrain.training.callbacks.patience.Patience
    validations: null
  checkpoints:
    _target_: audiotrain.training.callbacks.checkpoints.Checkpoints
    every_steps: 200
    every_minutes: 15
    keep_last: 3
    save_best: null
  samples:
    _target_: audiotrain.training.callbacks.samples.Samples
    every_steps: 0
    duration: null
    seed: 2036
  evaluation:
    _target_: audiotrain.training.callbacks.evaluation.Evaluation
    every_steps: 0
    clips: 32
    scorer: laion/clap-htsat-unfused
    asr: openai/whisper-base
    metrics: null
  profiling:
    _target_: audiotrain.training.callbacks.profiling.Profiling
    use: false
  watchdog:
    _target_: audiotrain.training.callbacks.watchdog.Watchdog
    use: false
    timeout: 600
codec:
  _target_: inherited
  sample_rate: 8000
  hop: 160
  window: 256
  mels: 16
  dimensions: 16
  codebooks: inherited
  codebook_size: 32
