"""From the `datasource` keys to a corpus. Every job that reads data comes through here."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from audiotrain.config.settings import Settings
from audiotrain.corpus.audit import Limits
from audiotrain.corpus.clip import Corpus
from audiotrain.corpus.load import load_corpus
from audiotrain.corpus.reading import Guesses, ReadOptions
from audiotrain.tasks import TASKS
from audiotrain.training.own_labels import labelled_sources, recordings_of, unheard
from audiotrain.utils.cache_store import cache_folder
from audiotrain.utils.errors import UserError, listing
from audiotrain.utils.ours import LABELS_RECORD, LABELS_TABLE

KEY_OF_SPLIT = {"train": "train", "valid": "valid", "test": "evaluate"}


def limits_of(settings: Settings) -> Limits:
    return TASKS[settings.task].limits(settings)


def corpus_of(settings: Settings, whole_clips: bool = False) -> Corpus:
    """The data as a new run takes it: audited, split, and then reviewed by the task."""
    return TASKS[settings.task].review(settings, audited_corpus(settings, whole_clips=whole_clips))


def unsplit_corpus(settings: Settings, **options: Any) -> Corpus:
    """The audited data, with only the splits that the corpus itself gives."""
    source = settings.datasource.model_copy(update={"valid_fraction": 0})
    return audited_corpus(settings.model_copy(update={"datasource": source}), **options)


def paths_by_split(settings: Settings, key_of_split: Mapping[str, str] = KEY_OF_SPLIT) -> dict[str, list[str]]:
    """`key_of_split` says which `datasource` key feeds which split. A source that the run labelled is its table."""
    paths = {split: settings.datasource.paths(key) for split, key in key_of_split.items()}
    labelled = labelled_sources(settings)
    paths["train"] = [str(labelled.get(path, path)) for path in paths["train"]]
    return paths


def audited_corpus(settings: Settings, key_of_split: Mapping[str, str] = KEY_OF_SPLIT, **options: Any) -> Corpus:
    """Read, audit and split the data. `options` go to `corpus_at`."""
    if not settings.datasource.train:
        raise UserError("There is no data. Add dset=FOLDER for your own audio, or dset=demo to try things out.")
    corpus = corpus_at(paths_by_split(settings, key_of_split), settings, **options)
    notes = []
    for source, folder in labelled_sources(settings).items():
        notes.append(f"its transcripts are model-labelled. To correct them, edit {folder / LABELS_TABLE}")
        new = unheard(recordings_of(source, settings), folder) if (folder / LABELS_RECORD).is_file() else []
        if new:
            notes.append(f"not counted until training has transcribed them: {listing(clip.path for clip in new)}")
    return replace(corpus, notes=notes + corpus.notes)


def corpus_at(
    paths: Mapping[str, Sequence[str]], settings: Settings, whole_clips: bool = False, **options: Any
) -> Corpus:
    """The corpus at those paths, by split. With `whole_clips`, as for speech, no clip is divided for validation."""
    source = settings.datasource
    guess = Guesses(source.guess.files, source.guess.tables, source.guess.splits, source.guess.speakers)
    reading = ReadOptions(
        source.layout, source.columns, source.text_column, source.encoding, guess, source.trim_silence
    )
    reading = replace(reading, language=settings.speech.language, **options)
    cache = cache_folder(settings.cache.path)
    limits = limits_of(settings)
    may_divide = not (whole_clips or limits.transcripts)
    return load_corpus(paths, cache, reading, limits, source.valid_fraction, indexed=True, may_divide=may_divide)
