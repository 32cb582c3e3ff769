"""`doctor`: trying a training job for a few steps before running it in full."""
