# Halve the learning rate when the validation loss has not improved for more than `patience` validations.
_target_: torch.optim.lr_scheduler.ReduceLROnPlateau
factor: 0.5
patience: 2
