"""Describing a corpus and its problems, as `check` and the start of training print them."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from audiotrain.audio import EXTENSIONS
from audiotrain.corpus import grouped, walking
from audiotrain.corpus.audit import Limits
from audiotrain.corpus.clip import SPLIT_NAMES, Clip, Problem
from audiotrain.corpus.clip_table import Corpus, disk_cached, seconds_of
from audiotrain.utils.console import count, format_duration
from audiotrain.utils.errors import listing

HISTOGRAM_EDGES = (0, 1, 2, 5, 10, 20, 30, 60, 180, 600, np.inf)  # Seconds.
HISTOGRAM_WIDTH = 40
MAX_SPEAKER_CHARACTERS = 20
MAX_REPEATED_CHARACTERS = 80  # A longer detail is not printed twice in a row.
FIXES_FOR_DROPPED = {"too short": "lower datasource.min_duration", "too long": "raise datasource.max_duration"}
FIXES_FOR_UNREAD = {
    walking.UNLISTED: "datasource.layout=folder uses every file and ignores manifests",
    walking.HIDDEN: "To use one, rename it or its folder",
    walking.GENERATED: "To train on generated audio, list it in a metadata.csv",
    walking.UNKNOWN_EXTENSION: "To use one, give it its format's extension",
}


class FileCounts(NamedTuple):
    """What became of every audio file. The used files and those left out add up to what is on the disk."""

    used: int
    left_out: dict[str, str]  # The reason for each file.

    @property
    def found(self) -> int:
        return self.used + len(self.left_out)

    def __str__(self) -> str:
        """Such as "9 on the disk: 7 used, 1 silent, 1 hidden"."""
        reasons = [f"{times:,} {reason}" for reason, times in Counter(self.left_out.values()).most_common()]
        return f"{self.found:,} on the disk: " + ", ".join([f"{self.used:,} used", *reasons])


def count_files(corpus: Corpus) -> FileCounts:
    """A file counts as used if any of its clips is."""
    used = {clip.path for clip in corpus.clips}
    left_out = {path: reason for path, reason in corpus.unread if path not in used}
    for problem in corpus.problems:
        if problem.dropped and problem.path not in used:
            shard, is_member, _ = problem.path.partition("::")
            is_audio_file = walking.is_audio(problem.path) and os.path.lexists(problem.path)
            if is_audio_file or (is_member and os.path.isfile(shard)):
                left_out[problem.path] = problem.reason
    return FileCounts(len(used), left_out)


def notes_on_unread(unread: dict[str, str]) -> list[str]:
    """A line with an example for each reason why audio files were skipped. These files have no `Problem`."""
    examples = {reason: path for path, reason in reversed(unread.items())}
    notes = []
    for reason, times in Counter(unread.values()).items():
        fix = f". {FIXES_FOR_UNREAD[reason]}" if reason in FIXES_FOR_UNREAD else ""
        notes.append(f"audio files left out as {reason}: {times:,}, such as {examples[reason]}{fix}")
    return notes


def size(clips: Sequence[Clip]) -> str:
    """Such as "8 clips, 12 s"."""
    return f"{count(len(clips), 'clip')}, {format_duration(seconds_of(clips))}"


@disk_cached
def overview(corpus: Corpus) -> list[str]:
    """The lines with which `check` describes a corpus."""
    lines = [f"Layout    {corpus.layout}"]
    lines += [f"          {note}" for note in corpus.notes]
    lines.append(f"Files     {count_files(corpus)}")
    clips = corpus.clips
    if not clips:
        return [*lines, "Clips     none usable"]

    durations = [clip.duration for clip in clips]
    seconds = sum(durations)
    splits = [f"{split}: {size(part)}" for split in SPLIT_NAMES if (part := corpus.part(split))]
    tags = Counter(name for clip in clips for name in clip.tags).most_common()
    rates = Counter(clip.sample_rate for clip in clips).most_common()
    speakers = Counter(clip.speaker for clip in clips if clip.speaker).most_common()
    names = listing((f"{name[:MAX_SPEAKER_CHARACTERS]} ({times})" for name, times in speakers), most=6)
    return [
        *lines,
        f"Clips     {len(clips):,} usable, {format_duration(seconds)} ({seconds / 3600:.2f} hours)",
        f"Splits    {'; '.join(splits)}",
        f"Captions  {sum(clip.captioned for clip in clips):,} of {count(len(clips), 'clip')}",
        f"Tags      {listing(f'{name} ({times:,})' for name, times in tags) or 'none'}",
        f"Speakers  {len(speakers):,}: {names}" if speakers else "Speakers  0",
        f"Rates     {listing(f'{rate} Hz ({times:,})' for rate, times in rates)}",
        f"Lengths   {format_duration(min(durations))} to {format_duration(max(durations))}",
        *_histogram(durations),
        *(f"{'' if row else 'Room':10}{line}" for row, line in enumerate(room_lines(corpus))),
    ]


def room_lines(corpus: Corpus) -> list[str]:
    """The noise and reverberation of speech in plain words, and what is done about them."""
    room = corpus.room
    if room is None:
        return []
    measured, cleaned = room["measured"], room["cleaned"]

    def extent(clips: int) -> str:
        return "" if clips == measured else f" in {clips:,} of {count(measured, 'measured clip')}"

    noise = f"background noise{extent(room['noisy'])}" if room["noisy"] else "little background noise"
    echo = f"echo{extent(room['reverberant'])}" if room["reverberant"] else "little echo"
    lines = [
        f"{noise}: the speech is about {room['snr']:.0f} dB above the noise (SNR)",
        f"{echo}: the speech is about {room['c50']:.0f} dB above its reverberation (C50)",
    ]
    if room["files"] and max(room["noisy"], room["reverberant"]) < measured / 2:
        lines.append(f"heard in {listing(room['files'], most=3)}")
    if cleaned:
        lines.append(f"training hears cleaned copies of {count(cleaned, 'clip')}; the recordings are not changed")
    elif room["files"]:
        lines.append("a model learns the noise and echo that it hears. datasource.clean=auto reduces both")
    return lines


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
    """Problems grouped by reason, those that drop clips first. At most `limit` of each group are shown."""
    ordered = sorted(problems, key=lambda problem: not problem.dropped)
    lines = []
    for (reason, dropped), group in grouped(ordered, lambda problem: (problem.reason, problem.dropped)).items():
        lines.append(f"{reason}: {len(group):,} {'dropped' if dropped else 'kept'}")
        previous = None
        for problem in group[:limit]:
            is_long_repeat = problem.detail == previous and len(problem.detail) > MAX_REPEATED_CHARACTERS
            detail = "as above" if is_long_repeat else problem.detail
            lines.append(f"  {problem.path}: {detail}" if detail else f"  {problem.path}")
            previous = problem.detail
        if limit is not None and len(group) > limit:
            lines.append(f"  and {len(group) - limit:,} more, which `check --all` lists")
    return lines


@disk_cached
def refusal(corpus: Corpus, limits: Limits) -> str | None:
    """The message that stops training on this corpus, or None if training may start."""
    by_reason = Counter(problem.reason for problem in corpus.problems if problem.dropped)
    dropped = by_reason.total()
    total = dropped + len(corpus.clips)
    if not total:
        cause = f"No audio can be used ({count_files(corpus)})" if corpus.unread else "No audio was found"
        return f"{cause}. Give a folder with files such as {', '.join(EXTENSIONS[:6])}, or a table of them."

    reasons = ", ".join(f"{times:,} {reason}" for reason, times in by_reason.most_common())
    fixes = ["Fix the problems listed", *(fix for reason, fix in FIXES_FOR_DROPPED.items() if reason in by_reason)]
    if limits.transcripts and by_reason.keys() & {"no caption", "too long"}:
        fixes.append("cut and transcribe the recordings with `python -m audiotrain label PATH OUT`")
    if not corpus.clips:
        return f"No clip is usable: {reasons}. {', or '.join(fixes)}."
    if dropped > limits.max_dropped * total:
        return (
            f"{dropped:,} of {total:,} clips were dropped ({reasons}), which is more than "
            f"datasource.max_dropped={limits.max_dropped:g} allows. "
            f"{', '.join(fixes)}, or raise that share to train on the rest."
        )
    if limits.min_total_duration:
        seconds = seconds_of(corpus.part("train")) + seconds_of(corpus.part("valid"))
        if seconds < limits.min_total_duration:
            return (
                f"There are {seconds:.1f} s of usable audio, and training needs at least "
                f"{limits.min_total_duration:g} s (datasource.min_total_duration). "
                "A voice is good from a minute, and better from five. To record more: python -m audiotrain record DIR"
            )
    return None
