"""`evaluate`: find a model's held-out audio and its training audio, score the model, and keep the result."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import chdir
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from audiotrain.checkpoints.folder import RunFolder
from audiotrain.checkpoints.loading import load
from audiotrain.checkpoints.reading import read_checkpoint
from audiotrain.commands.generate import read_prompts
from audiotrain.config.compose import compose_settings
from audiotrain.config.keys import flatten, is_within, set_key
from audiotrain.config.overrides import Override, as_overrides
from audiotrain.config.settings import Config
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.clip_table import Corpus
from audiotrain.data.augment import Augmentation, identity_of
from audiotrain.data.cache import CacheEntries, cached_tokens
from audiotrain.data.review import review_corpus
from audiotrain.metrics.base import Evaluation
from audiotrain.metrics.evaluation import EvaluationData, Judges, evaluate_model
from audiotrain.metrics.speech import TextFile
from audiotrain.models.base import AudioLM
from audiotrain.models.tts import TTSModel
from audiotrain.training.run_data import SavedRun, read_run_data
from audiotrain.training.sources import Sources
from audiotrain.utils import console
from audiotrain.utils.cache_store import cache_folder
from audiotrain.utils.errors import UserError, listing
from audiotrain.utils.files import StrPath
from audiotrain.utils.registry import PlugIns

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
    path = Path(model.origin.get("source", ""))
    run = None
    if path.suffix == ".ckpt":  # Loading the model has verified it.
        run = SavedRun(path.absolute(), read_checkpoint(path, verify=False)["audiotrain"])
    if given:
        dataset = _given_dataset(model, given, run)
        moved = _moved_dataset(dataset, run) if run else None
        return _on_own_audio(model, moved) if moved else _on_given_audio(model, dataset, run)
    if run is None:
        source = model.origin.get("source", "This model")
        raise UserError(f"{source} is not a run, so it has no dataset. Give held-out audio with --dset PATH.")
    try:
        own = _own_dataset(model, run)
    except UserError as error:
        raise UserError(f"The run's data cannot be read, so give some with --dset PATH. {error}") from error
    return _on_own_audio(model, own)


def _moved_dataset(given: Dataset, run: SavedRun) -> Dataset | None:
    """The run's own clips and split, if its files have left their place and are the given ones."""
    if run.clip_list is None or run.clip_list.as_corpus(given.sources.cache):
        return None
    corpus = run.corpus_in(given.sources)
    if corpus is None:
        return None
    console.warn("this is the run's own data in another place, so the clips that the run held out are used.")
    return Dataset(given.sources, corpus, run.stored["data"].get("transform_code", ""))


def _on_own_audio(model: AudioLM, own: Dataset) -> EvaluationData:
    held_out, split = _held_out(own.corpus, own.corpus.part("valid"), "validation")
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
    held_out, split = _held_out(corpus, corpus.clips, "given")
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


def _given_dataset(model: AudioLM, given: Sequence[str], run: SavedRun | None) -> Dataset:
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
        [*(SPEECH_OVERRIDES if model.makes == "speech" else ()), *as_overrides(overrides=borrowed), *given]
    )
    sources = Sources(settings, borrowed=not names_columns)
    for guess in sources.audited.notes:
        console.warn(guess)
    return Dataset(sources, review_corpus(settings, sources.audited, model.configured_as))


def _held_out(corpus: Corpus, otherwise: Sequence[Clip], otherwise_name: str) -> tuple[Sequence[Clip], str]:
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


def _own_dataset(model: AudioLM, run: SavedRun) -> Dataset:
    """The clips that the run trained and validated on, as far as their files are still there."""
    stored = run.stored
    config = stored["config"]
    config["datasource"]["allow_change"] = False
    for key, value in model.fixed_settings().items():  # A fine-tune's config only says "inherited".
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


def evaluate(
    model: StrPath | AudioLM,
    dset: StrPath | Sequence[StrPath] | None = None,
    *,
    overrides: Mapping[str, Any] | Sequence[str] | None = None,
    text_file: StrPath | None = None,
    checkpoint: str | int | None = None,
    scorer: str | None = None,
    asr: str | None = None,
    metrics: Sequence[str] | None = None,
    limit: int = 200,
    seed: int = 0,
    device: str = "auto",
    weights: str | None = None,
    precision: str = "float32",
    base: StrPath | None = None,
    plugins: PlugIns = None,
) -> Evaluation:
    """Score a model beside real held-out audio and its codec round trip, as in `result["model"]["wer"]`.

    `model` is whatever `load` takes, with the same options, or a model that is loaded. `dset` is other held-out audio
    than the run's own, and `limit` the most clips to use, or 0 for all. `scorer` judges music, or is "none", and `asr`
    judges speech. `metrics` names plug-ins; by default all that are installed are used.

    `dset` is read with the run's own `datasource` settings where they fit it, and `overrides` changes those.

    With `text_file`, a speech model says its lines, at most `limit` of them, in place of the held-out clips' texts.

    The result for a run's checkpoint is kept in its folder, for `report`, `compare` and the model card, unless
    the folder already has one with more clips, or with as many clips and more measures.
    """
    if not isinstance(limit, int) or limit < 0:
        raise UserError(f"limit must be a number of clips, or 0 for all, not {limit!r}.")
    judges = Judges(scorer, asr, [metrics] if isinstance(metrics, str) else metrics)
    lines = None if text_file is None else _read_text_file(text_file)
    given = as_overrides(dset=dset or None, overrides=overrides)
    if isinstance(model, AudioLM):
        if (checkpoint, weights, base, device, precision) != (None, None, None, "auto", "float32"):
            raise UserError("This model is already loaded. Give those options to audiotrain.load, or give its path.")
        return _evaluate(model, given, lines, judges, limit, seed)

    loaded = load(
        model, checkpoint=checkpoint, device=device, weights=weights, precision=precision, base=base, plugins=plugins
    )
    results = _evaluate(loaded, given, lines, judges, limit, seed)
    run = RunFolder.of_checkpoint(loaded.origin["source"])
    if run and precision == "float32":
        try:
            run.write_evaluation(results, given=bool(given or lines))
        except UserError as error:
            console.warn_exception(error, f"the result is not kept for `report`. {error}")
    return results


def _read_text_file(path: StrPath) -> TextFile:
    lines = read_prompts(path)
    for line in lines:
        if not any(map(str.isalnum, line)):
            raise UserError(f"{path} has a line with nothing to say, {line!r}. Remove it, or give it a word.")
    return TextFile(Path(path).name, lines)


def _evaluate(
    model: AudioLM, given: list[str], text_file: TextFile | None, judges: Judges, limit: int, seed: int
) -> Evaluation:
    if text_file and not isinstance(model, TTSModel):
        raise UserError(f"--text-file gives words to say, and this is a {model.family} model. Leave it out.")
    data = evaluation_data(model, given)._replace(text_file=text_file)
    was_training = model.training
    try:
        with torch.random.fork_rng([]):  # Building a scorer draws random initial weights.
            results = evaluate_model(model.eval(), data, judges, limit, seed)
    finally:
        model.train(was_training)
    results["step"] = model.origin.get("step")
    results["weights"] = model.origin.get("weights", "raw")
    return results
