"""Which of Lightning's Trainer options a config may set."""

import inspect
from collections.abc import Iterable

from lightning.pytorch import Trainer

from audiotrain.utils.errors import UserError, suggest

# Options whose job one of our keys does.
INSTEAD = {
    "accumulate_grad_batches": "dataset.micro_batch_size",
    "barebones": "optim.steps",
    "callbacks": "callbacks",
    "check_val_every_n_epoch": "valid.every_steps",
    "default_root_dir": "run_dir",
    "enable_checkpointing": "checkpoint.every_steps",
    "fast_dev_run": "optim.steps",
    "gradient_clip_algorithm": "optim.max_norm",
    "gradient_clip_val": "optim.max_norm",
    "limit_train_batches": "optim.steps",
    "limit_val_batches": "dataset.valid.num_samples",
    "log_every_n_steps": "logging.every_steps",
    "logger": "logger=csv, logger=wandb or loggers",
    "max_epochs": "optim.steps",
    "min_epochs": "optim.steps",
    "min_steps": "optim.steps",
    "num_sanity_val_steps": "valid.every_steps",
    "overfit_batches": "optim.steps",
    "plugins": "optim.steps",
    "use_distributed_sampler": "dataset.batch_size",
    "val_check_interval": "valid.every_steps",
}


def check_trainer_options(names: Iterable[str]) -> None:
    known_keys = [f"trainer.{name}" for name in inspect.signature(Trainer.__init__).parameters]
    for name in names:
        key = f"trainer.{name}"
        if name in INSTEAD:
            raise UserError(f"{key} cannot be set, because audiotrain manages it. Use {INSTEAD[name]}.")
        if key not in known_keys:
            raise UserError(f"There is no key {key}.{suggest(key, known_keys)}")
