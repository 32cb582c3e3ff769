"""From the `datasource` keys to a corpus. `check`, `prepare` and training all come through here."""

import argparse
import os
from typing import Any

from audiotrain.cache_store import cache_folder
from audiotrain.config.compose import compose_config
from audiotrain.config.keys import Config, is_speech
from audiotrain.corpus.audit import Limits
from audiotrain.corpus.clip import Corpus
from audiotrain.corpus.load import load_corpus
from audiotrain.corpus.reading import ReadOptions
from audiotrain.errors import UserError


def as_list(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


def limits_of(config: Config) -> Limits:
    source = config["datasource"]
    # Speech is never cut under its transcript, so a clip must fit in a segment.
    longest = source["max_duration"] or (config["dataset"]["segment_duration"] if is_speech(config) else None)
    return Limits(source["min_duration"], longest, source["max_dropped"], transcripts=is_speech(config))


def corpus_of(config: Config, **splits: str) -> Corpus:
    """`splits` says which `datasource` key feeds which split, where that is not the usual."""
    source = config["datasource"]
    if not source["train"]:
        raise UserError("There is no data. Add dset=FOLDER for your own audio, or dset=demo to try things out.")
    splits = splits or {"train": "train", "valid": "valid", "test": "evaluate"}
    return load_corpus(
        {split: as_list(source[key]) for split, key in splits.items()},
        cache_folder(config["cache"]["path"]),
        ReadOptions(source["layout"], source["columns"], source["text_column"], source["encoding"]),
        limits_of(config),
        source["valid_fraction"],
    )


def config_of(args: argparse.Namespace) -> Config:
    """The config that training on `args.path` would have."""
    if os.path.exists(spaced := " ".join([args.path, *args.overrides])) and args.overrides:
        raise UserError(f'Put quotes round a path with spaces: "{spaced}".')
    layout = [f"datasource.layout={args.layout}"] if args.layout else []
    return compose_config([f"dset={args.path.removeprefix('dset=')}", *layout, *args.overrides], args.config_dir)
