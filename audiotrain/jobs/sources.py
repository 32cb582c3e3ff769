"""From the `datasource` keys to a corpus. Every job that reads data comes through here."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from audiotrain.cache_store import cache_folder
from audiotrain.config.keys import as_list
from audiotrain.config.settings import Settings
from audiotrain.corpus.audit import Limits
from audiotrain.corpus.clip import Corpus
from audiotrain.corpus.load import load_corpus
from audiotrain.corpus.reading import Guesses, ReadOptions
from audiotrain.errors import UserError
from audiotrain.files.ours import LABELS_TABLE
from audiotrain.jobs.own_labels import labelled_sources
from audiotrain.tasks import TASKS

KEY_OF_SPLIT = {"train": "train", "valid": "valid", "test": "evaluate"}


def limits_of(settings: Settings) -> Limits:
    return TASKS[settings.task].limits(settings)


def corpus_of(settings: Settings, **options: bool) -> Corpus:
    """The data as training takes it: audited, split, and then reviewed by the task. `options` join `ReadOptions`."""
    return TASKS[settings.task].review(settings, audited_corpus(settings, KEY_OF_SPLIT, **options))


def audited_corpus(settings: Settings, key_of_split: Mapping[str, str] = KEY_OF_SPLIT, **options: Any) -> Corpus:
    """Read, audit and split the data. `key_of_split` says which `datasource` key feeds which split."""
    source = settings.datasource
    if not source.train:
        raise UserError("There is no data. Add dset=FOLDER for your own audio, or dset=demo to try things out.")
    paths = {split: as_list(source[key]) for split, key in key_of_split.items()}
    labelled = labelled_sources(settings)
    paths["train"] = [str(labelled.get(path, path)) for path in paths["train"]]
    corpus = corpus_at(paths, settings, **options)
    notes = [
        f"its transcripts are model-labelled. To correct them, edit {one / LABELS_TABLE}" for one in labelled.values()
    ]
    return replace(corpus, notes=notes + corpus.notes)


def corpus_at(paths: Mapping[str, Sequence[str]], settings: Settings, **options: Any) -> Corpus:
    """The corpus at those paths, by split, as these settings read one."""
    source = settings.datasource
    guess = Guesses(source.guess.files, source.guess.tables, source.guess.splits, source.guess.speakers)
    reading = ReadOptions(
        source.layout, source.columns, source.text_column, source.encoding, guess, source.trim_silence
    )
    reading = replace(reading, language=settings.speech.language, **options)
    cache = cache_folder(settings.cache.path)
    return load_corpus(paths, cache, reading, limits_of(settings), source.valid_fraction, indexed=True)
