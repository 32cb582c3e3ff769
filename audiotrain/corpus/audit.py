"""Holding what the manifests claim against the files, and keeping the clips that can be trained on."""

import statistics
from dataclasses import dataclass
from pathlib import Path

from audiotrain.corpus.clip import Clip, Problem
from audiotrain.corpus.facts import Facts, facts_of
from audiotrain.corpus.fields import tags_from

SILENT_PEAK = 1e-3  # -60 dB.
CLIPPED_SHARE = 0.01
SLACK_SECONDS = 0.2  # Decoders disagree by this much on an MP3's length.
SLOWEST_SPEECH = 3.0  # Characters a second. A corpus with fewer has captions, not transcripts.
FASTEST_SPEECH = 50.0


@dataclass(frozen=True)
class Limits:
    min_duration: float = 0.1
    max_duration: float | None = None
    max_dropped: float = 0.5  # The share of clips that may be lost before training refuses.
    transcripts: bool = False  # Whether a clip is useless without text that fits its audio.


def audit(clips: list[Clip], limits: Limits, cache: Path) -> tuple[list[Clip], list[Problem]]:
    """The usable clips, with their true durations, rates, digests and embedded tags, and every problem found."""
    problems: list[Problem] = []
    kept: list[Clip] = []
    first_with_sound: dict[str, Clip] = {}
    segments_seen: set[tuple[str, float, float | None]] = set()
    by_file = sorted(clips, key=lambda clip: (clip.path, clip.start))
    paths = list(dict.fromkeys(clip.path for clip in by_file))
    known, path = zip(paths, facts_of(paths, cache), strict=True), None
    for clip in by_file:
        if clip.path != path:
            path, (stamp, facts) = next(known)
        found = _mismatches(clip, facts)
        if not facts.fault:
            _fill_in(clip, facts, stamp)
        if fault := _fault(clip, facts, limits):
            problems.append(Problem(clip.path, *fault))
            continue
        if facts.clipped > CLIPPED_SHARE:
            found.append(("clipped", f"{facts.clipped:.0%} of its samples are at full scale"))
        twin = first_with_sound.setdefault(facts.sound, clip)
        clip.recording = twin.digest
        if clip.start or clip.end is not None:
            repeated = (facts.sound, clip.start, clip.end) in segments_seen
            segments_seen.add((facts.sound, clip.start, clip.end))
        else:
            repeated = twin is not clip
        if repeated:
            found.append(("duplicate", "it is listed twice" if twin.path == path else f"same audio as {twin.path}"))
        if not clip.captioned:
            found.append(("no caption", ""))
        problems += [Problem(clip.path, reason, detail, dropped=False) for reason, detail in found]
        kept.append(clip)
    return _with_fitting_text(kept, limits, problems), problems


def _mismatches(clip: Clip, facts: Facts) -> list[tuple[str, str]]:
    if facts.fault:
        return []
    seconds, wrong = facts.frames / facts.rate, []
    if clip.duration and abs(clip.duration - seconds) > max(SLACK_SECONDS, 0.01 * seconds):
        wrong.append(f"the manifest says {clip.duration:g} s and the file has {seconds:.2f} s")
    if clip.sample_rate and clip.sample_rate != facts.rate:
        wrong.append(f"the manifest says {clip.sample_rate} Hz and the file has {facts.rate} Hz")
    if clip.end is not None and clip.end > seconds + SLACK_SECONDS:
        wrong.append(f"a segment ends at {clip.end:g} s and the file at {seconds:.2f} s")
    return [("manifest mismatch", "; ".join(wrong) + "; the file's values are used")] if wrong else []


def _fill_in(clip: Clip, facts: Facts, stamp: bytes) -> None:
    seconds = facts.frames / facts.rate
    clip.duration = (seconds if clip.end is None else min(clip.end, seconds)) - clip.start
    clip.sample_rate, clip.digest, clip.stamp = facts.rate, bytes.fromhex(facts.digest), stamp
    if facts.tags:
        clip.text = clip.text or facts.tags.get("description", "")
        clip.tags = tags_from(facts.tags) | dict(clip.tags)


def _fault(clip: Clip, facts: Facts, limits: Limits) -> tuple[str, str] | None:
    """Why a clip must be dropped, if it must."""
    if facts.fault:
        return facts.fault, facts.detail
    seconds = facts.frames / facts.rate
    if clip.duration <= 0 or (limits.transcripts and clip.end is not None and clip.end > seconds + SLACK_SECONDS):
        end = "its end" if clip.end is None else f"{clip.end:g} s"
        return "manifest mismatch", f"no segment from {clip.start:g} s to {end} fits in a file of {seconds:.2f} s"
    if facts.peak < SILENT_PEAK:
        return "silent", "in mono it never rises above -60 dB"
    if clip.duration < limits.min_duration:
        return "too short", f"{clip.duration:.3g} s is under datasource.min_duration={limits.min_duration:g}"
    if limits.max_duration and clip.duration > limits.max_duration:
        return (
            "too long",
            f"{clip.duration:.1f} s is over the limit of {limits.max_duration:g} s (datasource.max_duration)",
        )
    if limits.transcripts and not clip.text:
        return "no caption", "speech needs a transcript"
    return None


def _with_fitting_text(clips: list[Clip], limits: Limits, problems: list[Problem]) -> list[Clip]:
    """Report transcripts far from the corpus's own pace, which works in any script."""
    paces = [len(clip.text) / clip.duration for clip in clips if clip.text]
    pace = statistics.median(paces) if paces else 0.0
    if pace < SLOWEST_SPEECH and not limits.transcripts:
        return clips
    pace = max(pace, SLOWEST_SPEECH)
    kept = []
    for clip in clips:
        length = len(clip.text)
        too_long = length > min(3.5 * pace, FASTEST_SPEECH) * clip.duration + 10
        too_short = 0 < length < pace / 5 * (clip.duration - 2)
        if too_long or too_short:
            reason = f"transcript too {'long' if too_long else 'short'}"
            detail = f"{length} characters in {clip.duration:.1f} s, where {pace * clip.duration:.0f} are usual"
            problems.append(Problem(clip.path, reason, detail, dropped=limits.transcripts))
        if not (limits.transcripts and (too_long or too_short)):
            kept.append(clip)
    return kept
