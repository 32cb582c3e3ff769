# @package _global_
# Also log to Weights & Biases. It needs `pip install wandb`.
loggers:
  wandb: {_target_: lightning.pytorch.loggers.WandbLogger, project: audiotrain}
