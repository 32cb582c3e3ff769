"""The training loop: one LightningModule and its callbacks. Nothing outside this package uses Lightning."""
