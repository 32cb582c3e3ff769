"""Holding what the manifests claim against the files, and keeping the clips that can be trained on."""

import math
import os
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from textwrap import shorten

from audiotrain.corpus import first_rules
from audiotrain.corpus.audio_info import AudioInfo, audio_info_of
from audiotrain.corpus.clip import CAPTION_TAGS, Clip, Problem
from audiotrain.corpus.fields import tags_from
from audiotrain.corpus.label_record import stale_labels
from audiotrain.corpus.reading import Reading
from audiotrain.corpus.timed.cues import without_annotations
from audiotrain.corpus.times import SLACK_SECONDS, settle_times, silence_at_ends
from audiotrain.utils.cache_store import key_of
from audiotrain.utils.errors import listing

SILENT_PEAK = 1e-3  # -60 dB.
QUIET_PEAK = 1e-2  # -40 dB.
CLIPPED_SHARE = 0.01
SLACK_SHARE = 0.01
EXAMPLE_CHARACTERS = 60

# Paces, in characters a second.
SLOWEST_SPEECH = 3.0  # A corpus with fewer has captions, not transcripts.
FASTEST_SPEECH = 50.0
# How far a transcript may stray from its corpus's pace, with allowances for short clips.
MAX_TIMES_FASTER = 3.5
MAX_TIMES_SLOWER = 5
SPARE_CHARACTERS = 10
SPARE_SECONDS = 2

CHOOSE_A_TRACK = "To use another, save it as a file of its own, as `label --track` does"

BY_FILE = attrgetter("place_in_shard", "path", "start")


@dataclass(frozen=True)
class Limits:
    """What is required of a clip, and of the corpus."""

    min_duration: float = 0.1
    max_duration: float | None = None
    max_dropped: float = 0.5  # The share of clips that may be lost before training refuses.
    transcripts: bool = False  # Whether a clip is useless without text that fits its audio.


def audit(clips: list[Clip], limits: Limits, cache: Path) -> tuple[list[Clip], list[Problem]]:
    """The usable clips, with their true durations, rates, digests and embedded tags, and every problem found."""
    return audit_in_order(sorted(clips, key=BY_FILE), limits, cache, Reading())


def audit_in_order(
    clips: list[Clip], limits: Limits, cache: Path, reading: Reading
) -> tuple[list[Clip], list[Problem]]:
    """As `audit`, for clips whose order is to be kept."""
    kept: list[Clip] = []
    problems: list[Problem] = []
    recordings = _Recordings()
    for clip, stamp, facts in _with_facts(clips, cache):
        if reading.options.first_rules:
            facts = first_rules.facts_then(clip.path, facts)
        if facts.fault:
            problems.append(Problem(clip.path, facts.fault, facts.detail))
            continue
        file_seconds = facts.frames / facts.rate
        if not reading.options.first_rules:
            settle_times(clip, file_seconds, reading)
        mismatch = _mismatch(clip, file_seconds, facts.rate)  # Before the claims are overwritten.
        silence = silence_at_ends(clip, facts, reading.options.trim_silence) if limits.transcripts else ""
        _fill_in(clip, file_seconds, facts, stamp, reading)
        several_speakers = _keep_spoken_words(clip, reading) if limits.transcripts else ""
        labelled = reading.labelled.get(clip.path, [])
        fault = stale_labels(clip, facts, labelled) or _fault(clip, file_seconds, facts, limits)
        if fault:
            problems.append(fault)
            continue

        kept.append(clip)
        flaws = {
            "manifest mismatch": mismatch,
            "silence at the ends": silence,
            "several speakers": several_speakers,
            **_flaws_of_sound(facts),
        }
        problems += [Problem(clip.path, reason, detail, dropped=False) for reason, detail in flaws.items() if detail]
        duplicate = recordings.add(clip, facts.sound)
        if duplicate:
            problems.append(duplicate)
        if not clip.captioned:
            problems.append(Problem(clip.path, "no caption", dropped=False))

    kept, misfits = _check_paces(kept, limits)
    return kept, problems + misfits


def _with_facts(clips: list[Clip], cache: Path) -> Iterator[tuple[Clip, bytes, AudioInfo]]:
    """Each clip, with its file's stamp and facts."""
    files = audio_info_of([ref for ref, _ in groupby(clips, attrgetter("ref"))], cache)
    for (_, its_clips), (stamp, facts) in zip(groupby(clips, attrgetter("ref")), files, strict=True):
        for clip in its_clips:
            yield clip, stamp, facts


def _keep_spoken_words(clip: Clip, reading: Reading) -> str:
    """Take the annotations out of a clip's transcript. Returns the problem, if they name several speakers."""
    text, speakers = without_annotations(clip.text)
    if text != clip.text:
        name = os.path.basename(clip.path)
        reading.note(f"tags for noises, times and speakers are removed from transcripts, as in {name}", topic="tags")
    clip.text = text
    if len(speakers) == 1:
        clip.speaker = clip.speaker or speakers[0]
    if len(speakers) < 2:
        return ""
    return f"its transcript names {len(speakers)} speakers ({listing(speakers)}). Cut it with `label`"


def _flaws_of_sound(facts: AudioInfo) -> dict[str, str]:
    """The detail of each, by its reason."""
    flaws = {}
    if facts.clipped > CLIPPED_SHARE:
        flaws["clipped"] = f"{facts.clipped:.0%} of its samples are at full scale"
    if facts.swing < QUIET_PEAK:
        flaws["very quiet"] = f"it peaks at {20 * math.log10(facts.swing):.0f} dB. Turn it up, or record it again"
    if facts.channel is not None:
        flaws["channels cancel"] = f"one is upside down, so only channel {facts.channel + 1} is read"
    if facts.gain != 1:
        decibels = -20 * math.log10(facts.gain)
        flaws["over full scale"] = f"its floating-point samples exceed 1, so it is turned down by {decibels:.1f} dB"
    if facts.stated_frames:
        stated, actual = facts.stated_frames / facts.rate, facts.frames / facts.rate
        flaws["longer than its header"] = f"its header says {stated:.2f} s, and all {actual:.2f} s are read"
    if facts.tracks:
        names = ", ".join(f"{number} ({name})" for number, name in enumerate(facts.tracks, 1))
        flaws["several audio tracks"] = f"it has the tracks {names}, and only track 1 is read. {CHOOSE_A_TRACK}"
    return flaws


def _mismatch(clip: Clip, file_seconds: float, file_rate: int) -> str:
    """What a manifest claims that the file belies, or nothing."""
    errors = []
    if clip.duration and abs(clip.duration - file_seconds) > max(SLACK_SECONDS, SLACK_SHARE * file_seconds):
        errors.append(f"the manifest says {clip.duration:g} s and the file has {file_seconds:.2f} s")
    if clip.sample_rate and clip.sample_rate != file_rate:
        errors.append(f"the manifest says {clip.sample_rate} Hz and the file has {file_rate} Hz")
    if _ends_past(clip, file_seconds):
        errors.append(f"a segment ends at {clip.end:g} s and the file at {file_seconds:.2f} s")
    if not errors:
        return ""
    return "; ".join([*errors, "the file's values are used"])


def _ends_past(clip: Clip, file_seconds: float) -> bool:
    return clip.end is not None and clip.end > file_seconds + SLACK_SECONDS


def _fill_in(clip: Clip, file_seconds: float, facts: AudioInfo, stamp: bytes, reading: Reading) -> None:
    end = file_seconds if clip.end is None else min(clip.end, file_seconds)
    clip.duration = end - clip.start
    clip.sample_rate = facts.rate
    clip.digest = bytes.fromhex(facts.digest)
    clip.stamp = stamp
    clip.channel = facts.channel
    if clip.channel is not None:  # Caches may hold the tokens of the mix.
        clip.digest = key_of(clip.digest, clip.channel)
    if facts.gain != 1 or facts.stated_frames:  # Caches may hold the tokens of the samples as the header gives them.
        clip.digest = key_of(clip.digest, facts.sound)
    if facts.tags:
        _add_embedded_tags(clip, facts.tags, reading)


def _add_embedded_tags(clip: Clip, tags: dict[str, str], reading: Reading) -> None:
    """The tags inside a file fill in what its row or sidecar leaves out."""
    had_caption = clip.captioned
    clip.text = clip.text or tags.get("description", "")
    clip.tags = tags_from(tags, reading.options.first_rules) | dict(clip.tags)
    if not had_caption and (clip.text if reading.is_speech else clip.captioned):
        caption = clip.text or listing(clip.tags[name] for name in CAPTION_TAGS if name in clip.tags)
        example = f"{shorten(caption, EXAMPLE_CHARACTERS)!r} in {os.path.basename(clip.path)}"
        reading.note(f"captions come from the tags inside audio files, such as {example}", topic="embedded tags")


def _fault(clip: Clip, file_seconds: float, facts: AudioInfo, limits: Limits) -> Problem | None:
    """Why a clip of a sound file must be dropped, if it must."""
    if clip.duration <= 0 or (limits.transcripts and _ends_past(clip, file_seconds)):
        end = "its end" if clip.end is None else f"{clip.end:g} s"
        detail = f"no segment from {clip.start:g} s to {end} fits in a file of {file_seconds:.2f} s"
        return Problem(clip.path, "manifest mismatch", detail)
    if facts.swing < SILENT_PEAK:
        return Problem(clip.path, "silent", "in mono it never rises above -60 dB")
    if clip.duration < limits.min_duration:
        detail = f"{clip.duration:.3g} s is under datasource.min_duration={limits.min_duration:g}"
        return Problem(clip.path, "too short", detail)
    if limits.max_duration and clip.duration > limits.max_duration:
        detail = f"{clip.duration:.1f} s is over the limit of {limits.max_duration:g} s (datasource.max_duration)"
        return Problem(clip.path, "too long", detail)
    if limits.transcripts and not clip.text:
        return Problem(clip.path, "no caption", "speech needs a transcript")
    return None


class _Recordings:
    """Tells which clips share their samples, whatever files they lie in."""

    def __init__(self) -> None:
        self._first_clips: dict[str, Clip] = {}
        self._segments: set[tuple[str, float, float | None]] = set()

    def add(self, clip: Clip, samples_digest: str) -> Problem | None:
        """Set a clip's `recording`, and return the problem if it repeats an earlier clip."""
        first_clip = self._first_clips.setdefault(samples_digest, clip)
        clip.recording = first_clip.digest
        if clip.is_segment:
            segment = (samples_digest, clip.start, clip.end)
            is_repeat = segment in self._segments
            self._segments.add(segment)
        else:
            is_repeat = first_clip is not clip
        if not is_repeat:
            return None
        detail = "it is listed twice" if first_clip.path == clip.path else f"same audio as {first_clip.path}"
        return Problem(clip.path, "duplicate", detail, dropped=False)


def _check_paces(clips: list[Clip], limits: Limits) -> tuple[list[Clip], list[Problem]]:
    """Report transcripts far from the corpus's own pace, which works in any script. Returns the clips to keep."""
    paces = [len(clip.text) / clip.duration for clip in clips if clip.text]
    median_pace = statistics.median(paces) if paces else 0.0
    if median_pace < SLOWEST_SPEECH and not limits.transcripts:
        return clips, []
    usual_pace = max(median_pace, SLOWEST_SPEECH)
    fastest_pace = min(MAX_TIMES_FASTER * usual_pace, FASTEST_SPEECH)
    slowest_pace = usual_pace / MAX_TIMES_SLOWER

    kept = []
    problems = []
    for clip in clips:
        length = len(clip.text)
        too_long = length > fastest_pace * clip.duration + SPARE_CHARACTERS
        too_short = 0 < length < slowest_pace * (clip.duration - SPARE_SECONDS)
        if too_long or too_short:
            reason = "transcript too long" if too_long else "transcript too short"
            detail = f"{length} characters in {clip.duration:.1f} s, where {usual_pace * clip.duration:.0f} are usual"
            problems.append(Problem(clip.path, reason, detail, dropped=limits.transcripts))
            if limits.transcripts:
                continue
        kept.append(clip)
    return kept, problems
