"""A corpus and its problems, in words."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np

from audiotrain.audio import EXTENSIONS
from audiotrain.console import count, span
from audiotrain.corpus.audit import Limits
from audiotrain.corpus.clip import Clip, Corpus, Problem
from audiotrain.errors import listing

HISTOGRAM_EDGES = (0, 1, 2, 5, 10, 20, 30, 60, 180, 600, np.inf)


def size(clips: list[Clip]) -> str:
    return f"{count(len(clips), 'clip')}, {span(sum(clip.duration for clip in clips))}"


def overview(corpus: Corpus) -> list[str]:
    clips = corpus.clips
    lines = [f"Layout    {corpus.layout}", *(f"          {note}" for note in corpus.notes)]
    if not clips:
        return [*lines, "Clips     none usable"]
    parts = {split: corpus.part(split) for split in ("train", "valid", "test")}
    speakers = Counter(clip.speaker for clip in clips if clip.speaker).most_common()
    rates = Counter(clip.sample_rate for clip in clips).most_common()
    tags = Counter(name for clip in clips for name in clip.tags).most_common()
    durations = [clip.duration for clip in clips]
    lines += [
        f"Clips     {len(clips):,} usable, {span(sum(durations))} ({sum(durations) / 3600:.2f} hours)",
        "Splits    " + "; ".join(f"{split}: {size(part)}" for split, part in parts.items() if part),
        f"Captions  {sum(clip.captioned for clip in clips):,} of {count(len(clips), 'clip')}",
        "Tags      " + (listing(f"{name} ({times:,})" for name, times in tags) or "none"),
        f"Speakers  {len(speakers):,}"
        + (": " if speakers else "")
        + listing((f"{s[:20]} ({n})" for s, n in speakers), 6),
        "Rates     " + listing(f"{rate} Hz ({times:,})" for rate, times in rates),
        f"Lengths   {span(min(durations))} to {span(max(durations))}",
    ]
    counts = np.histogram(durations, HISTOGRAM_EDGES)[0]
    filled = np.flatnonzero(counts)
    for row in range(filled[0], filled[-1] + 1):
        low, high = HISTOGRAM_EDGES[row : row + 2]
        label = f"over {low} s" if high == np.inf else f"{low}-{high} s"
        lines.append(f"  {label:>10} {counts[row]:>8,} {'#' * int(np.ceil(40 * counts[row] / counts.max()))}".rstrip())
    return lines


def problem_lines(problems: list[Problem], most: int | None) -> list[str]:
    """Problems by reason, dropped ones first, with at most `most` of each in full."""
    groups = defaultdict(list)
    for problem in sorted(problems, key=lambda problem: not problem.dropped):
        groups[problem.reason, problem.dropped].append(problem)
    lines = []
    for (reason, dropped), group in groups.items():
        lines.append(f"{reason}: {len(group):,} {'dropped' if dropped else 'kept'}")
        for row, problem in enumerate(group[:most]):
            repeated = row and len(problem.detail) > 80 and problem.detail == group[row - 1].detail
            lines.append(
                f"  {problem.path}{': ' if problem.detail else ''}{'as above' if repeated else problem.detail}"
            )
        if most is not None and len(group) > most:
            lines.append(f"  and {len(group) - most:,} more, which `check --all` lists")
    return lines


def refusal(corpus: Corpus, limits: Limits) -> str | None:
    """Why training on this corpus must not start, if it must not."""
    dropped = Counter(problem.reason for problem in corpus.problems if problem.dropped)
    lost, total = dropped.total(), dropped.total() + len(corpus.clips)
    if not total:
        return f"No audio was found. Give a folder with files such as {', '.join(EXTENSIONS[:6])}, or a table of them."
    reasons = ", ".join(f"{times:,} {reason}" for reason, times in dropped.most_common())
    settings = {"too short": "lower datasource.min_duration", "too long": "raise datasource.max_duration"}
    fix = ", ".join(["Mend what is listed", *(advice for reason, advice in settings.items() if reason in dropped)])
    if not corpus.clips:
        return f"No clip is usable: {reasons}. {fix.replace(', ', ', or ')}."
    if lost > limits.max_dropped * total:
        return (
            f"{lost:,} of {total:,} clips were dropped ({reasons}), which is more than "
            f"datasource.max_dropped={limits.max_dropped:g} allows. {fix}, or raise that share to train on the rest."
        )
    return None


def as_json(corpus: Corpus) -> dict[str, Any]:
    clip_keys = ("path", "start", "duration", "text", "speaker", "split", "sample_rate", "tags")
    problem_keys = ("path", "reason", "dropped", "detail")
    return {
        "layout": corpus.layout,
        "notes": corpus.notes,
        "clips": [{key: getattr(clip, key) for key in clip_keys} for clip in corpus.clips],
        "problems": [{key: getattr(problem, key) for key in problem_keys} for problem in corpus.problems],
    }
