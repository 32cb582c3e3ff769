"""A corpus and its problems, in words."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from audiotrain.audio import EXTENSIONS
from audiotrain.corpus.accounting import account_of
from audiotrain.corpus.audit import Limits
from audiotrain.corpus.clip import SPLIT_NAMES, Clip, Corpus, Problem
from audiotrain.corpus.clip_table import disk_cached, seconds_of
from audiotrain.utils.console import count, span
from audiotrain.utils.errors import listing

HISTOGRAM_EDGES = (0, 1, 2, 5, 10, 20, 30, 60, 180, 600, np.inf)  # Seconds.
HISTOGRAM_WIDTH = 40
SPEAKERS_LISTED = 6
MAX_SPEAKER_CHARACTERS = 20
MAX_REPEATED_CHARACTERS = 80  # A longer detail is not printed twice in a row.
USUAL_EXTENSIONS = EXTENSIONS[:6]
FIXES = {"too short": "lower datasource.min_duration", "too long": "raise datasource.max_duration"}
LABEL_FIX = "cut and transcribe the recordings with `python -m audiotrain label PATH OUT`"
CLIP_KEYS = ("path", "start", "duration", "text", "speaker", "split", "sample_rate", "tags")
PROBLEM_KEYS = ("path", "reason", "dropped", "detail")


def size(clips: Sequence[Clip]) -> str:
    """Such as "8 clips, 12 s"."""
    return f"{count(len(clips), 'clip')}, {span(seconds_of(clips))}"


@disk_cached
def overview(corpus: Corpus) -> list[str]:
    """The lines with which `check` describes a corpus."""
    lines = [f"Layout    {corpus.layout}"]
    lines += [f"          {note}" for note in corpus.notes]
    lines.append(f"Files     {account_of(corpus)}")
    clips = corpus.clips
    if not clips:
        return [*lines, "Clips     none usable"]

    durations = [clip.duration for clip in clips]
    seconds = sum(durations)
    captioned = sum(clip.captioned for clip in clips)
    lines += [
        f"Clips     {len(clips):,} usable, {span(seconds)} ({seconds / 3600:.2f} hours)",
        f"Splits    {_splits(corpus)}",
        f"Captions  {captioned:,} of {count(len(clips), 'clip')}",
        f"Tags      {_tags(clips)}",
        f"Speakers  {_speakers(clips)}",
        f"Rates     {_rates(clips)}",
        f"Lengths   {span(min(durations))} to {span(max(durations))}",
    ]
    return lines + _histogram(durations)


def _splits(corpus: Corpus) -> str:
    parts = {split: corpus.part(split) for split in SPLIT_NAMES}
    return "; ".join(f"{split}: {size(clips)}" for split, clips in parts.items() if clips)


def _tags(clips: Sequence[Clip]) -> str:
    tags = Counter(name for clip in clips for name in clip.tags)
    return listing(f"{name} ({times:,})" for name, times in tags.most_common()) or "none"


def _speakers(clips: Sequence[Clip]) -> str:
    speakers = Counter(clip.speaker for clip in clips if clip.speaker)
    if not speakers:
        return "0"
    names = [f"{name[:MAX_SPEAKER_CHARACTERS]} ({times})" for name, times in speakers.most_common()]
    return f"{len(speakers):,}: {listing(names, SPEAKERS_LISTED)}"


def _rates(clips: Sequence[Clip]) -> str:
    rates = Counter(clip.sample_rate for clip in clips)
    return listing(f"{rate} Hz ({times:,})" for rate, times in rates.most_common())


def _histogram(durations: list[float]) -> list[str]:
    counts, _ = np.histogram(durations, HISTOGRAM_EDGES)
    filled_rows = np.flatnonzero(counts)
    lines = []
    for row in range(filled_rows[0], filled_rows[-1] + 1):
        low, high = HISTOGRAM_EDGES[row : row + 2]
        label = f"over {low} s" if high == np.inf else f"{low}-{high} s"
        bar = "#" * math.ceil(HISTOGRAM_WIDTH * counts[row] / counts.max())
        lines.append(f"  {label:>10} {counts[row]:>8,} {bar}".rstrip())
    return lines


@disk_cached
def problem_lines(problems: Sequence[Problem], limit: int | None) -> list[str]:
    """Problems by reason, dropped ones first, with at most `limit` of each in full."""
    dropped_first = sorted(problems, key=lambda problem: not problem.dropped)
    groups = defaultdict(list)
    for problem in dropped_first:
        groups[problem.reason, problem.dropped].append(problem)

    lines = []
    for (reason, dropped), group in groups.items():
        outcome = "dropped" if dropped else "kept"
        lines.append(f"{reason}: {len(group):,} {outcome}")
        lines += _details(group[:limit])
        if limit is not None and len(group) > limit:
            lines.append(f"  and {len(group) - limit:,} more, which `check --all` lists")
    return lines


def _details(problems: Sequence[Problem]) -> list[str]:
    lines = []
    previous_detail = None
    for problem in problems:
        if not problem.detail:
            lines.append(f"  {problem.path}")
        elif problem.detail == previous_detail and len(problem.detail) > MAX_REPEATED_CHARACTERS:
            lines.append(f"  {problem.path}: as above")
        else:
            lines.append(f"  {problem.path}: {problem.detail}")
        previous_detail = problem.detail
    return lines


@disk_cached
def refusal(corpus: Corpus, limits: Limits) -> str | None:
    """Why training on this corpus must not start, if it must not."""
    by_reason = Counter(problem.reason for problem in corpus.problems if problem.dropped)
    dropped = by_reason.total()
    total = dropped + len(corpus.clips)
    if not total:
        extensions = ", ".join(USUAL_EXTENSIONS)
        cause = f"No audio can be used ({account_of(corpus)})" if corpus.unread else "No audio was found"
        return f"{cause}. Give a folder with files such as {extensions}, or a table of them."

    reasons = ", ".join(f"{times:,} {reason}" for reason, times in by_reason.most_common())
    fixes = ["Mend what is listed"]
    fixes += [fix for reason, fix in FIXES.items() if reason in by_reason]
    if limits.transcripts and by_reason.keys() & {"no caption", "too long"}:
        fixes.append(LABEL_FIX)
    if not corpus.clips:
        return f"No clip is usable: {reasons}. {', or '.join(fixes)}."
    if dropped > limits.max_dropped * total:
        return (
            f"{dropped:,} of {total:,} clips were dropped ({reasons}), which is more than "
            f"datasource.max_dropped={limits.max_dropped:g} allows. "
            f"{', '.join(fixes)}, or raise that share to train on the rest."
        )
    return None


def as_json(corpus: Corpus) -> dict[str, Any]:
    """What `check --json` prints."""
    account = account_of(corpus)
    left_out = [{"path": path, "reason": reason} for path, reason in account.left_out.items()]
    return {
        "layout": corpus.layout,
        "notes": corpus.notes,
        "clips": [_attributes(clip, CLIP_KEYS) for clip in corpus.clips],
        "problems": [_attributes(problem, PROBLEM_KEYS) for problem in corpus.problems],
        "files": {"found": account.found, "used": account.used, "left_out": left_out},
    }


def _attributes(record: Clip | Problem, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(record, name) for name in names}
