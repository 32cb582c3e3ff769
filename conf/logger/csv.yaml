# @package _global_
loggers:
  csv: {_target_: lightning.pytorch.loggers.CSVLogger, name: csv, flush_logs_every_n_steps: 10}
