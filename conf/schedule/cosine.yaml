# A linear warm-up and then a cosine decay, with the arguments in schedule.cosine.
_target_: null
lr_scheduler: cosine
