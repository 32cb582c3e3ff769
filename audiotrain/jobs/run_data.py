"""A run's own data. One that the first release started keeps its clips, even where its folder now reads otherwise."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from audiotrain import console
from audiotrain.config.settings import Settings
from audiotrain.corpus.clip import Clip, Corpus
from audiotrain.errors import UserError
from audiotrain.jobs.resume_checks import FIRST_RULES, data_record
from audiotrain.jobs.sources import corpus_of

ASPECTS: dict[str, Callable[[Clip], Any]] = {
    "text": lambda clip: clip.text,
    "speaker": lambda clip: clip.speaker,
    "set of tags": lambda clip: clip.tags,
    "split": lambda clip: clip.split,
    "start or end": lambda clip: (clip.start, clip.end),
    "weight": lambda clip: clip.weight,
    "channel": lambda clip: clip.channel,
}


class RunData(NamedTuple):
    corpus: Corpus
    record: dict[str, Any]  # For the run's checkpoints.


def read_run_data(settings: Settings, stored: dict[str, Any] | None) -> RunData:
    """`stored` is the record in the checkpoint that the run goes on from, if it is to keep its clips."""
    if stored is None or stored.get("rules", FIRST_RULES) != FIRST_RULES:
        return _as_read_today(settings)
    try:
        today = _as_read_today(settings)
    except UserError as error:
        then = _as_read_then(settings, stored)
        if then is None:
            raise
        return _kept(then, [f"it would be refused: {error.args[0]}"])

    if today.record["digest"] == stored["digest"]:
        return today
    then = _as_read_then(settings, stored)
    if then is None:
        return today
    return _kept(then, _differences(then.corpus, today.corpus))


def _as_read_today(settings: Settings) -> RunData:
    corpus = corpus_of(settings)
    return RunData(corpus, data_record(corpus))


def _as_read_then(settings: Settings, stored: dict[str, Any]) -> RunData | None:
    """None unless that gives the very clips that the run had."""
    try:
        with console.muted():
            corpus = corpus_of(settings, first_rules=True)
    except UserError:
        return None
    record = data_record(corpus) | {"rules": FIRST_RULES}
    return RunData(corpus, record) if record["digest"] == stored["digest"] else None


def _kept(then: RunData, differences: list[str]) -> RunData:
    then.corpus.notes += [
        "this run keeps the clips that it started with. This version of audiotrain reads the same files otherwise:",
        *(f"  {line}" for line in differences),
        "to take that up, add datasource.allow_change=true, or start a new run with init_from",
    ]
    return then


def _differences(then: Corpus, today: Corpus) -> list[str]:
    old, new = _by_file(then), _by_file(today)
    changed_files = {
        "now used": [path for path in new if path not in old],
        "now left out": [path for path in old if path not in new],
    }
    shared = [path for path in new if path in old]
    for name, aspect in ASPECTS.items():
        changed = [path for path in shared if list(map(aspect, old[path])) != list(map(aspect, new[path]))]
        changed_files[f"with another {name}"] = changed
    lines = [
        f"{console.count(len(paths), 'file')} {change}, such as {paths[0]}"
        for change, paths in changed_files.items()
        if paths
    ]
    return lines or ["the clips come in another order"]


def _by_file(corpus: Corpus) -> dict[str, list[Clip]]:
    clips = defaultdict(list)
    for clip in corpus.clips:
        clips[clip.path].append(clip)
    return clips
