"""One rank sends itself a signal at a chosen moment: MOMENT="name call rank signal"."""

import os
import signal

import torch
from lightning.pytorch import Callback

from audiotrain.codec.spectral import Spectral
from audiotrain.data import cache
from audiotrain.models.music import MusicModel
from audiotrain.training.solver import Solver

MOMENTS = {
    "cache": (Spectral, "encode"),
    "step": (Solver, "training_step"),
    "validation": (Solver, "validation_step"),
    "sampling": (MusicModel, "sample_previews"),
    "save": (torch, "save"),
}


class SmallCacheParts(Callback):
    """A callback only because every rank makes its callbacks before it does anything else."""

    def __init__(self):
        cache.BATCH_SECONDS["cpu"] = 4  # So that a few short clips make several parts.


class AtTheMoment(SmallCacheParts):
    def __init__(self):
        super().__init__()
        name, calls, rank, signal_name = os.environ["MOMENT"].split()
        owner, attribute = MOMENTS[name]
        real = getattr(owner, attribute)
        calls_left = int(calls)

        def counted(*arguments, **options):
            nonlocal calls_left
            calls_left -= 1
            if calls_left == 0 and os.environ.get("LOCAL_RANK", "0") == rank:
                if name == "save":
                    arguments[1].write(b"half a checkpoint")
                    arguments[1].flush()
                os.kill(os.getpid(), getattr(signal, signal_name))
            return real(*arguments, **options)

        setattr(owner, attribute, counted)
