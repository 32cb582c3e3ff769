# The built-in callbacks, in the order that they run after each step: so a step is validated, then saved, then sampled.
# To configure one, set the key that it refers to, such as optim.max_norm.
# To add any Lightning callback, set callbacks.NAME._target_=CLASS. Keys beside the _target_ are its arguments.
precision:
  _target_: audiotrain.training.callbacks.optimization.Precision
  autocast: ${autocast}
  dtype: ${autocast_dtype}
schedule:  # If schedule._target_ is set, that scheduler runs in this place.
  _target_: audiotrain.training.callbacks.schedule.CosineSchedule
  lr: ${optim.lr}
  scheduler: ${schedule.lr_scheduler}
  warmup: ${schedule.cosine.warmup}
  lr_min_ratio: ${schedule.cosine.lr_min_ratio}
  cycle_length: ${schedule.cosine.cycle_length}
  start: ${schedule.cosine.start}
clipping:
  _target_: audiotrain.training.callbacks.optimization.Clipping
  max_norm: ${optim.max_norm}
  max_skipped: ${optim.max_skipped}
ema:
  _target_: audiotrain.training.callbacks.optimization.EMA
  use: ${optim.ema.use}
  decay: ${optim.ema.decay}
  updates: ${optim.ema.updates}
  device: ${optim.ema.device}
timing:
  _target_: audiotrain.training.callbacks.diagnostics.Timing
  every_steps: ${logging.every_steps}
validation:
  _target_: audiotrain.training.callbacks.run.Validation
  every_steps: ${valid.every_steps}
reporting:
  _target_: audiotrain.training.callbacks.run.Reporting
  every_steps: ${logging.every_steps}
patience:
  _target_: audiotrain.training.callbacks.run.Patience
  validations: ${optim.patience}
checkpoints:
  _target_: audiotrain.training.callbacks.run.Checkpoints
  every_steps: ${checkpoint.every_steps}
  every_minutes: ${checkpoint.every_minutes}
  keep_last: ${checkpoint.keep_last}
samples:
  _target_: audiotrain.training.callbacks.samples.Samples
  every_steps: ${generate.every_steps}
  duration: ${generate.lm.gen_duration}
  seed: ${seed}
evaluation:
  _target_: audiotrain.training.callbacks.samples.Evaluation
  every_steps: ${evaluate.every_steps}
  clips: ${evaluate.num_samples}
  scorer: ${evaluate.scorer}
  asr: ${evaluate.asr}
  metrics: ${evaluate.metrics}
profiling:
  _target_: audiotrain.training.callbacks.diagnostics.Profiling
  use: ${profile}
watchdog:
  _target_: audiotrain.training.callbacks.diagnostics.Watchdog
  use: ${deadlock.use}
  timeout: ${deadlock.timeout}
