"""A run's folder, checkpoints and metrics. Nothing outside this package knows their paths.

Only reading a checkpoint imports torch, so that looking at runs is quick.
"""
