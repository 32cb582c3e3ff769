# Up to optim.lr and down again, once over the whole run. Copy this file for any other torch scheduler.
_target_: torch.optim.lr_scheduler.OneCycleLR
max_lr: ${optim.lr}
total_steps: ${total_steps:}
cycle_momentum: false
