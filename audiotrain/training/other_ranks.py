"""What the first rank hands to the others, so that each builds the same job."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from audiotrain.checkpoints.folder import Resume
from audiotrain.checkpoints.reading import read_checkpoint
from audiotrain.config.keys import flatten
from audiotrain.config.settings import Settings
from audiotrain.utils import registry


class WorkerSpec:
    """It is copied to each new process, with the plug-ins and classes that only the caller's program has."""

    def __init__(
        self,
        job_class: type,
        settings: Settings,
        checkpoint: Path | None,
        defaults: dict[str, Any],
        callbacks: Sequence[Any],
    ) -> None:
        self.job_class = job_class
        self.settings = settings
        self.checkpoint = checkpoint
        self.defaults = defaults
        self.callbacks = callbacks
        self.plug_ins = registry.REGISTERED
        self.from_main = _targets_in_main(settings)

    def run(self) -> None:
        for group, classes in self.plug_ins.items():
            for kind, cls in classes.items():  # An installed class arrives by its name, without its kind.
                registry.register(group, kind)(cls)
        vars(sys.modules["__main__"]).update(self.from_main)
        resume = None
        if self.checkpoint:
            resume = Resume(self.checkpoint, read_checkpoint(self.checkpoint, verify=False))  # The first rank has.
        job = self.job_class(self.settings, resume, self.defaults, self.callbacks)
        del resume  # It maps a file that may be pruned.
        job.train()


def _targets_in_main(settings: Settings) -> dict[str, Any]:
    """What `_target_=__main__.NAME` stands for. Another process has another `__main__`."""
    names = set()
    for key, value in flatten(settings.as_dict()).items():
        if key.endswith("_target_") and str(value).startswith("__main__."):
            names.add(value.split(".")[1])
    return {name: getattr(sys.modules["__main__"], name) for name in names}
