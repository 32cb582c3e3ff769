# optim.lr throughout, with no warm-up.
_target_: null
lr_scheduler: null
