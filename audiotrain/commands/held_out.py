"""Finding the audio that `evaluate` scores on, and the training audio that goes with it."""

import os
from collections.abc import Iterator, Sequence
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

import numpy as np

from audiotrain.checkpoints.folder import RunFolder
from audiotrain.checkpoints.reading import read_checkpoint
from audiotrain.codec.base import Codec
from audiotrain.config.compose import compose_settings
from audiotrain.config.keys import flatten, is_within, set_key
from audiotrain.config.overrides import Override, as_overrides
from audiotrain.config.settings import Config
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.clip_table import Corpus
from audiotrain.data.augment import Augmentation, identity_of
from audiotrain.data.cache import CacheEntries, cached_tokens
from audiotrain.data.review import review_corpus
from audiotrain.metrics.evaluation import EvaluationData
from audiotrain.models.base import AudioLM
from audiotrain.models.tts import TTSModel
from audiotrain.training.run_data import SavedRun, read_run_data
from audiotrain.training.sources import Sources
from audiotrain.utils import console
from audiotrain.utils.cache_store import cache_folder
from audiotrain.utils.errors import UserError, listing

SPEECH_OVERRIDES = ("solver=tts", "datasource.max_duration=600")  # For reading the speech that is given.
READING_KEYS = ("dset", "datasource", "speech.language", "cache.path")
COLUMN_KEYS = {"datasource.columns", "datasource.text_column"}
BORROWED_KEYS = (*COLUMN_KEYS, "datasource.encoding", "datasource.guess", "datasource.trim_silence")


class Dataset(NamedTuple):
    sources: Sources
    corpus: Corpus
    transform_code: str = ""  # As the run stored it.


def evaluation_data(model: AudioLM, given: Sequence[str] = ()) -> EvaluationData:
    """The held-out and training clips for a model. By default these are the clips of the model's own run.

    `given` are overrides that name another dataset. Its test split is held out, or else all of its clips.
    """
    run = run_of(model)
    if not given:
        return _on_own_audio(model, default_dataset(model, run))
    sources = given_sources(given, run, model)
    dataset = Dataset(sources, review_corpus(sources.settings, sources.audited, model.configured_as))
    moved = moved_dataset(sources, run)
    return _on_own_audio(model, moved) if moved else _on_given_audio(model, dataset, run)


def check_limit(limit: int) -> None:
    if not isinstance(limit, int) or limit < 0:
        raise UserError(f"limit must be a number of clips, or 0 for all, not {limit!r}.")


def run_of(loaded: AudioLM | Codec) -> SavedRun | None:
    """What the checkpoint that was loaded knows about its data. None for anything but a checkpoint."""
    path = Path(loaded.origin.get("source", ""))
    if path.suffix != ".ckpt":
        return None
    return SavedRun(path.absolute(), read_checkpoint(path, verify=False)["audiotrain"])  # Loading has verified it.


def default_dataset(loaded: AudioLM | Codec, run: SavedRun | None) -> Dataset:
    """The data to use when none is given, which is the run's own."""
    if run is None:
        source = loaded.origin.get("source", "This codec" if isinstance(loaded, Codec) else "This model")
        raise UserError(f"{source} is not a run, so it has no dataset. Give held-out audio with --dset PATH.")
    try:
        return _own_dataset(loaded, run)
    except UserError as error:
        raise UserError(f"The run's data cannot be read, so give some with --dset PATH. {error}") from error


def moved_dataset(given: Sources, run: SavedRun | None) -> Dataset | None:
    """The run's own clips and split, if its files have left their place and are the given ones."""
    if run is None or run.clip_list is None or run.clip_list.as_corpus(given.cache):
        return None
    corpus = run.corpus_in(given)
    if corpus is None:
        return None
    console.warn("this is the run's own data in another place, so the clips that the run held out are used.")
    return Dataset(given, corpus, run.stored["data"].get("transform_code", ""))


def _on_own_audio(model: AudioLM, own: Dataset) -> EvaluationData:
    held_out, split = held_out_of(own.corpus, own.corpus.part("valid"), "validation")
    trained_on = own.corpus.part("train")
    return EvaluationData(held_out, split, trained_on, _tokens(model, trained_on, own))


def _on_given_audio(model: AudioLM, dataset: Dataset, run: SavedRun | None) -> EvaluationData:
    corpus = dataset.corpus
    own = None
    if run and model.makes == "music":  # Only music is compared with its training audio.
        try:
            own = _own_dataset(model, run)
        except UserError as error:
            console.warn_exception(error, f"the run's own data cannot be read. {error}")
    held_out, split = held_out_of(corpus, corpus.clips, "given")
    trained_on: Sequence[Clip] = []
    if own:
        trained_on = own.corpus.part("train")
    elif split == "test":
        trained_on = corpus.part("train")

    seen = _files_of(held_out) & _files_of(trained_on)
    if seen:
        console.warn(
            f"the model was trained on {console.count(len(seen), 'file')} of these, which inflates its scores."
        )
    return EvaluationData(held_out, split, trained_on, _tokens(model, trained_on, own or dataset))


def given_sources(given: Sequence[str], run: SavedRun | None, model: AudioLM | None) -> Sources:
    """The data that these overrides name. It is read as `model` needs it, or for a codec with no demands."""
    keys = {Override.parse(override).key for override in given}
    for key in sorted(keys):
        if not is_within(key, *READING_KEYS):
            raise UserError(f"{key} has no effect on `evaluate`, which takes only {listing(READING_KEYS)}.")
    if not keys & {"dset", "datasource.train"}:
        raise UserError(f"{given[0]} says how to read other audio than the run's. Give that with --dset PATH.")

    # Other audio from the same source is likely to be read as the run's tables were.
    stored = flatten(run.stored["config"]) if run else {}
    borrowed = {key: value for key, value in stored.items() if is_within(key, *BORROWED_KEYS)}
    if isinstance(model, TTSModel):
        borrowed["speech.language"] = model.speaking.language
    names_columns = bool(keys & COLUMN_KEYS)
    if names_columns:
        borrowed = {key: value for key, value in borrowed.items() if key not in COLUMN_KEYS}
    settings = compose_settings(
        [*(SPEECH_OVERRIDES if model and model.makes == "speech" else ()), *as_overrides(overrides=borrowed), *given]
    )
    sources = Sources(settings, borrowed=not names_columns)
    for guess in sources.audited.notes:
        console.warn(guess)
    return sources


def held_out_of(corpus: Corpus, otherwise: Sequence[Clip], otherwise_name: str) -> tuple[Sequence[Clip], str]:
    """The clips to evaluate on and the name of their split: the test split if there is one, and else `otherwise`."""
    dropped = sum(problem.dropped for problem in corpus.problems)
    if dropped:
        console.warn(f"unusable clips are left out: {dropped:,}. `check` lists them.")
    test = corpus.part("test")
    if test:
        return test, "test"
    if not otherwise:
        raise UserError("There is no held-out audio. Give some with --dset PATH.")
    return otherwise, otherwise_name


def _own_dataset(loaded: AudioLM | Codec, run: SavedRun) -> Dataset:
    """The clips that the run trained and validated on, as far as their files are still there."""
    stored = run.stored
    config = stored["config"]
    config["datasource"]["allow_change"] = False
    fixed = loaded.fixed_settings() if isinstance(loaded, AudioLM) else {}
    for key, value in fixed.items():  # A fine-tune's config only says "inherited".
        set_key(config, key, value)
    folder = RunFolder.of_checkpoint(run.checkpoint)
    if folder:  # It may have moved, with the labels in it.
        config["run_dir"] = str(folder.path)
    started_in = stored["folder"] if Path(stored["folder"]).is_dir() else "."
    with chdir(started_in):
        cache = cache_folder(config["cache"]["path"])
        config["cache"]["path"] = str(cache.parent) if cache.is_dir() else None  # It may be another machine's.
        sources = Sources(Config.from_stored(config))
        corpus = run.corpus_in(sources) or read_run_data(sources, run).corpus
        return Dataset(sources, corpus, stored["data"].get("transform_code", ""))


def _files_of(clips: Sequence[Clip]) -> set[str]:
    return {os.path.realpath(clip.path) for clip in clips}


def _tokens(model: AudioLM, clips: Sequence[Clip], dataset: Dataset) -> Iterator[np.ndarray]:
    """The clean variants, and the augmented ones that are cached. Making those would run a stored `_target_`."""
    settings = dataset.sources.settings
    cache = cache_folder(settings.cache.path)
    cached_tokens(clips, 1, model.codec, Augmentation(), cache, model.device, channels=model.channels)
    identity = identity_of(settings.augment.transforms, dataset.transform_code)
    augmentation = Augmentation(settings.augment.speeds, identity=identity)
    yield from CacheEntries(clips, settings.cache.variants, model.codec, augmentation, cache, model.channels).tokens()
