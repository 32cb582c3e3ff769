# SGD with momentum. Copy this file for any other torch optimizer. The learning rate is only a starting point.
_target_: torch.optim.SGD
lr: 0.1
momentum: 0.9
