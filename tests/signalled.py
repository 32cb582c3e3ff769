"""The command line, with one rank sending itself a signal at a chosen moment: MOMENT="name call rank signal"."""

import os
import signal
import sys

import torch

from audiotrain.bundle.composer import Composer
from audiotrain.cli.main import main
from audiotrain.data import cache
from audiotrain.model.lm import LanguageModel
from audiotrain.training.solver import Solver

name, calls, rank, number = os.environ["MOMENT"].split()
owner, attribute = {
    "cache": (cache, "encode"),
    "step": (Solver, "training_step"),
    "validation": (LanguageModel, "losses"),
    "sampling": (Composer, "demonstrate"),
    "save": (torch, "save"),
}[name]
real, left = getattr(owner, attribute), int(calls)


def counted(*arguments, **options):
    global left
    left -= name != "validation" or not arguments[0].training
    if left == 0 and os.environ.get("LOCAL_RANK", "0") == rank:
        if name == "save":
            arguments[1].write(b"half a checkpoint")
            arguments[1].flush()
        os.kill(os.getpid(), getattr(signal, number))
    return real(*arguments, **options)


setattr(owner, attribute, counted)
cache.BATCH_SECONDS["cpu"] = 4  # So that a few short clips make several parts.
sys.exit(main())
