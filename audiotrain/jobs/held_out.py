"""The audio that `evaluate` judges a model on, and the audio that the model was trained on."""

import os
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

import numpy as np

from audiotrain import console
from audiotrain.bundle.base import Bundle
from audiotrain.bundle.voice import Voice
from audiotrain.cache_store import cache_folder
from audiotrain.config.compose import compose_config
from audiotrain.config.keys import Config
from audiotrain.corpus.clip import Clip, Corpus
from audiotrain.data.augment import Augmentation
from audiotrain.data.cache import Entries, cached_tokens
from audiotrain.errors import UserError
from audiotrain.jobs.sources import corpus_of
from audiotrain.runs.checkpoints import read_checkpoint


class Data(NamedTuple):
    held_out: list[Clip]
    split: str
    trained_on: list[Clip]
    tokens: Iterator[np.ndarray]  # Of `trained_on`, read only when asked for.


def data_of(model: Bundle, dset: str | None) -> Data:
    """A `dset` is all held out, unless it has a test split. A run's own data has its training split beside it."""
    source, speech, own = Path(model.origin["source"]), isinstance(model, Voice), None
    if source.suffix == ".ckpt" and not (dset and speech):
        try:
            own = _own(source)
        except UserError as error:
            if not dset:
                raise UserError(f"The run's data cannot be read, so give some with --dset PATH. {error}") from error
            console.note(f"the run's own data cannot be read. {error}")
    if dset:
        config = compose_config([f"dset={dset}", *["solver=tts", "datasource.max_duration=30"] * speech])
        corpus = corpus_of(config)
    elif own:
        config, corpus = own
    else:
        raise UserError(f"{source} is no run, and does not know its data. Give some with --dset PATH.")
    if dropped := sum(problem.dropped for problem in corpus.problems):
        console.note(f"unusable clips are left out: {dropped:,}. `check` lists them.")
    test = corpus.part("test")
    held, split = (test, "test") if test else (corpus.clips, "given") if dset else (corpus.part("valid"), "validation")
    if not held:
        raise UserError("There is no held-out audio. Give some with --dset PATH.")
    config, trained = (own[0], own[1].part("train")) if own else (config, corpus.part("train") if test else [])
    if dset and (seen := {os.path.realpath(c.path) for c in held} & {os.path.realpath(c.path) for c in trained}):
        console.note(f"the model was trained on {console.count(len(seen), 'file')} of these, which flatters it.")
    return Data(held, split, trained, _tokens(model, trained, config))


def _own(checkpoint: Path) -> tuple[Config, Corpus]:
    stored = read_checkpoint(checkpoint, verify=False)["audiotrain"]  # Loading the model has verified it.
    config = stored["config"]
    with chdir(stored["folder"] if Path(stored["folder"]).is_dir() else "."):
        cache = cache_folder(config["cache"]["path"])
        config["cache"]["path"] = str(cache.parent) if cache.is_dir() else None  # It may be another machine's.
        return config, corpus_of(config)


def _tokens(model: Bundle, clips: list[Clip], config: Config) -> Iterator[np.ndarray]:
    """The clean takes, and the augmented ones that are cached. Making those would run a stored config's `_target_`."""
    cache, augment = cache_folder(config["cache"]["path"]), config["augment"]
    cached_tokens(clips, 1, model.codec, Augmentation(), cache, model.device)
    named = Augmentation(augment["speeds"], identity=repr(augment["transforms"]))
    yield from Entries(clips, config["cache"]["variants"], model.codec, named, cache).tokens()
