# @package _global_
# Also write the metrics to a CSV file in the run folder.
loggers:
  csv: {_target_: lightning.pytorch.loggers.CSVLogger, name: csv, flush_logs_every_n_steps: 10}
