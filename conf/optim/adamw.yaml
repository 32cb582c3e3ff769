# AdamW, with the arguments in optim.adam.
_target_: null
optimizer: adamw
