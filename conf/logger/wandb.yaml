# @package _global_
# Needs `pip install wandb`.
loggers:
  wandb: {_target_: lightning.pytorch.loggers.WandbLogger, project: audiotrain}
