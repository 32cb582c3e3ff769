"""The records that pass from a corpus to training."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from audiotrain import audio
from audiotrain.utils.errors import without_credentials

CAPTION_TAGS = ("genre", "instrument", "key", "bpm", "moods", "keywords")
SPLIT_NAMES = ("train", "valid", "test")
# The tag that says who made a clip's labels, and how its value starts where a model did.
LABELLED_BY = "labelled_by"
MODEL_LABELLED = "model-labelled"


@dataclass(slots=True)
class Clip:
    """A file, or a stretch of one. A layout fills in what its files claim; the audit puts in what is true."""

    path: str  # Absolute, once a layout has been read.
    text: str = ""  # A description or a transcript.
    speaker: str = ""
    tags: Mapping[str, str] = field(default_factory=dict)  # Every other field, under its lower-case name.
    split: str = ""  # train, valid, test, or empty until one is chosen.
    weight: float = 1.0
    start: float = 0.0
    end: float | None = None  # None is the end of the file.
    duration: float = 0.0  # Of the clip. Before the audit, what a manifest claims for the whole file, if anything.
    sample_rate: int = 0
    source: int = 0  # Which of several mixed sources it came from.
    digest: bytes = b""  # Of the file's content.
    recording: bytes = b""  # Shared by a file's segments and by its exact duplicates.
    stamp: bytes = b""  # Of the file's size and times, when its content was read.
    channel: int | None = None  # The one to read, where a mix of the file's channels would cancel.
    member: audio.Member | None = None  # Where it lies inside a shard. `path` is then only a name to show.

    @property
    def ref(self) -> audio.AudioRef:
        """Where its bytes are."""
        return self.member or self.path

    @property
    def place_in_shard(self) -> tuple[str, int]:
        """Sorted by this, each shard is read from its start to its end, and files keep their order."""
        return (self.member.shard, self.member.place) if self.member else ("", 0)

    @property
    def captioned(self) -> bool:
        """Whether it has text, or tags to make a caption from."""
        return bool(self.text) or not self.tags.keys().isdisjoint(CAPTION_TAGS)

    @property
    def is_segment(self) -> bool:
        """Whether it was given as a stretch of its file."""
        return self.start != 0 or self.end is not None

    def read(self, rate: int, offset: float = 0.0, samples: int | None = None, channels: int = 1) -> np.ndarray:
        """Its audio, once it is audited: all of it, or so many samples from `offset` seconds into it."""
        if samples is None:
            samples = round((self.duration - offset) * rate)
        return audio.read(self.ref, rate, self.start + offset, samples, self.channel, channels)

    def stream(self, rate: int, channels: int = 1) -> Generator[np.ndarray, None, None]:
        """The audio of its whole file, in blocks."""
        return audio.stream(self.ref, rate, channel=self.channel, channels=channels)

    def text_or(self, default: str) -> str:
        """Its text, or `default` where it has neither that nor tags for a caption."""
        return self.text if self.captioned else default

    def label(self, name: str) -> str:
        """The speaker or a tag, by name, or nothing."""
        if name == "speaker":
            return self.speaker
        return self.tags.get(name, "")


@dataclass(frozen=True, slots=True)
class Problem:
    """Something wrong with an audio file, a manifest or a sidecar, and whether it cost a clip."""

    path: str
    reason: str  # One of a few fixed phrases, to count by.
    detail: str = ""
    dropped: bool = True

    def __post_init__(self) -> None:
        for name in ("path", "detail"):  # A table's row may name its audio by a signed address.
            object.__setattr__(self, name, without_credentials(getattr(self, name)))


@dataclass
class Corpus:
    """The usable clips of some sources, and all that was wrong with them."""

    layout: str
    clips: Sequence[Clip]  # These two are lists, unless they are mapped from a large corpus's index.
    problems: Sequence[Problem]
    notes: list[str] = field(default_factory=list)  # Choices made while reading, for people to see.
    reviewed: list[Clip] = field(default_factory=list, kw_only=True)  # What a task's review saw, and may have dropped.
    unread: Mapping[str, str] = field(default_factory=dict, kw_only=True)  # Why each other audio file gave no clip.

    @property
    def remembered_by(self) -> list[object]:
        return [self.clips, self.problems, self.layout, self.notes]

    def part(self, split: str) -> Sequence[Clip]:
        """The clips of one split."""
        if isinstance(self.clips, list):
            return [clip for clip in self.clips if clip.split == split]
        return self.clips.part(split)  # type: ignore[attr-defined]

    def release(self) -> None:
        """Let go of the clips that a first start holds in memory. They stay mapped."""
        for records in (self.clips, self.problems):
            getattr(records, "held", []).clear()

    def with_problems(self, more: list[Problem]) -> Self:
        return replace(self, problems=self.problems + more)  # type: ignore[operator]
