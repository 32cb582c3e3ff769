"""A run's folder, checkpoints and metrics. Nothing outside this package knows their paths."""
