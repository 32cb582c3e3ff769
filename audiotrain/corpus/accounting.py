"""What became of every audio file: those used and those left out add up to what is on the disk."""

import os
from collections import Counter
from typing import NamedTuple

from audiotrain.corpus import walking
from audiotrain.corpus.clip import Corpus

UNLISTED = "not listed in a manifest"
SECOND_MICROPHONE = "from a second microphone"
OTHER_SPLIT = "in a split that was not asked for"
REMEDIES = {
    UNLISTED: "datasource.layout=folder uses every file and ignores manifests",
    walking.IS_HIDDEN: "To use one, rename it or its folder",
    walking.IS_GENERATED: "To train on generated audio, list it in a metadata.csv",
    walking.UNKNOWN_EXTENSION: "To use one, give it its format's extension",
}


class Account(NamedTuple):
    used: int
    left_out: dict[str, str]  # The reason for each file.

    @property
    def found(self) -> int:
        return self.used + len(self.left_out)

    def __str__(self) -> str:
        """Such as "9 on the disk: 7 used, 1 silent, 1 hidden"."""
        reasons = [f"{times:,} {reason}" for reason, times in Counter(self.left_out.values()).most_common()]
        return f"{self.found:,} on the disk: " + ", ".join([f"{self.used:,} used", *reasons])


def account_of(corpus: Corpus) -> Account:
    """A file counts as used if any clip of it is."""
    used = {clip.path for clip in corpus.clips}
    left_out = {path: reason for path, reason in corpus.unread.items() if path not in used}
    for problem in corpus.problems:
        if problem.dropped and problem.path not in used and _is_on_the_disk(problem.path):
            left_out[problem.path] = problem.reason
    return Account(len(used), left_out)


def _is_on_the_disk(path: str) -> bool:
    """Whether it is an audio file there, or one in a shard."""
    shard, is_member, _ = path.partition("::")
    return (walking.is_audio(path) and os.path.lexists(path)) or (bool(is_member) and os.path.isfile(shard))


def notes_on_unread(unread: dict[str, str]) -> list[str]:
    """A line for each reason, with an example. Files that have a problem are told of among the problems."""
    examples = {reason: path for path, reason in reversed(unread.items())}
    notes = []
    for reason, times in Counter(unread.values()).items():
        remedy = f". {REMEDIES[reason]}" if reason in REMEDIES else ""
        notes.append(f"audio files left out as {reason}: {times:,}, such as {examples[reason]}{remedy}")
    return notes
