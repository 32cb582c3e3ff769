"""Labelling speech: cut recordings into segments, find the speakers, transcribe, and join the segments into clips."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np
import torch

from audiotrain import audio
from audiotrain.corpus.clip import Clip
from audiotrain.labelling import vad
from audiotrain.labelling.asr import LOOP, NOT_SPEECH, RATE, LabellingASR, Transcript, standard_code
from audiotrain.labelling.base import (
    MAIN_SPEAKER,
    SECOND_SPEAKER,
    LeftOut,
    Row,
    cached_map,
    map_recordings,
    model_key,
    model_labelled,
    other_speaker_names,
)
from audiotrain.labelling.embeddings import SpeakerEncoder, cluster_speakers
from audiotrain.labelling.script import UNSPACED_END, Script, ScriptFile, boundary_score_of, match_to_script
from audiotrain.utils import console
from audiotrain.utils.errors import UserError
from audiotrain.utils.hub import public_name

MIN_SHARE_IN_SCRIPT = 0.2
CUT_THRESHOLD = 0.75  # Between the boundary scores of a clause and of a sentence, so only sentence ends attract cuts.
PAUSE_WEIGHT = 0.2  # Of two cuts with the same boundary score, the one with the longer pause wins.
TOO_SHORT = "too short, with no speech beside it"
OTHER_LANGUAGE = "in another language"

LANGUAGE_SAMPLE_SIZE = 8
CONFIDENT = 0.6  # These two are probabilities from Whisper's language identification.
IMPROBABLE = 0.02
# Languages that Whisper confuses. The probabilities within a group count toward each of its members.
CLOSE_LANGUAGES = (
    {"hi", "ur", "pa", "sd", "ne", "sa"}, {"bn", "as"}, {"id", "ms", "jw", "su"}, {"sr", "hr", "bs"}, {"no", "nn"},
    {"zh", "yue"}, {"th", "lo"}, {"fa", "tg"}, {"tr", "az", "tk"}, {"tt", "ba", "kk"}, {"bg", "mk"}, {"ru", "be"},
    {"nl", "af"}, {"de", "lb", "yi"}, {"is", "fo"}, {"es", "gl"}, {"pt", "gl"}, {"ca", "oc"}, {"fr", "ht"},
)  # fmt: skip


@dataclass
class Segment:
    """A span of speech that is transcribed on its own. A row of the table is one or more consecutive segments."""

    recording: Clip
    phrase: vad.Phrase
    text: str = ""
    confidence: float = 0.0
    boundary_score: float = 0.0  # See `boundary_score_of`.
    fault: str = ""  # Why the segment is left out, or "".
    voice: int = 0  # Its speaker cluster, among the recordings that have the same `speaker`.

    @property
    def seconds(self) -> float:
        return self.phrase.end - self.phrase.start

    @property
    def key(self) -> tuple[bytes, float, float]:
        return self.recording.recording, self.phrase.start, self.phrase.end

    def samples(self) -> np.ndarray:
        return self.recording.read(RATE, self.phrase.start, round(self.seconds * RATE))


def label_speech(
    recordings: Sequence[Clip],
    asr: LabellingASR,
    language: str | None,
    script: ScriptFile | None,
    cache: Path,
    language_check: bool = True,
) -> tuple[list[Row], list[LeftOut]]:
    """Rows of transcribed clips, and the parts of the recordings that were left out."""
    code = asr.code_of(language) if language else None  # An unknown language fails before the slow steps.
    # With a script, segments are as short as the pauses allow, so that a slip or a heading loses little audio.
    segments, left_out = find_segments(recordings, 0.0 if script else vad.SHORTEST_SECONDS, asr.device, cache)
    if not segments:
        return [], left_out
    transcriber = _Transcriber(asr, cache)
    if code and language_check:
        transcriber.check_language(segments, code)
    code = code or transcriber.detect_language(segments)

    transcripts = transcriber.transcribe(segments, code)
    for segment, transcript in zip(segments, transcripts, strict=True):
        segment.text, segment.confidence, segment.fault, _ = transcript
        segment.boundary_score = boundary_score_of(segment.text)
    labeller = public_name(asr.name)
    if script:  # Speech in another language will not match the script, so it needs no check.
        _match_script(script, segments, code)
        labeller += ", matched to a script"
    elif language_check:
        for index, (other, text) in transcriber.other_languages(segments, transcripts, code).items():
            segments[index].fault, segments[index].text = OTHER_LANGUAGE, f"{other}: {text}"

    clips = [clip for group in _by_recording(segments) for clip in _join_into_clips(group)]
    for clip in clips:
        if clip.fault:
            left_out.append(LeftOut(clip.recording.path, clip.phrase.start, clip.phrase.end, clip.fault, clip.text))
    # Keep the user's code if it is more specific than Whisper's, such as pt-BR, or nb where Whisper has only no.
    if language and language.lower().startswith(f"{code}-"):
        code = language
    elif language and language.lower() != code and len(standard_code(language)) <= 3:  # A longer one is a name.
        code = standard_code(language)
    rows = _rows([clip for clip in clips if not clip.fault], {"language": code} | model_labelled(labeller))
    return rows, sorted(left_out)


def find_segments(
    recordings: Sequence[Clip], shortest: float, device: torch.device, cache: Path
) -> tuple[list[Segment], list[LeftOut]]:
    """Cut recordings into single-speaker segments, of at least `shortest` seconds where that is possible.

    Speakers are clustered before short utterances are joined, so that a short answer is not joined to its question.
    """

    def detect(recording: Clip, advance: Callable[[float], None]) -> tuple[list[vad.Phrase], list[vad.Span]]:
        return vad.find_phrases(vad.detect_activity(recording, advance), recording.duration)

    def embed(missing: list[Segment]) -> Iterator[list[float]]:
        encoder = SpeakerEncoder(device)
        with console.progress("Comparing voices", len(missing)) as advance, audio.reading_forward():
            for utterance in missing:
                yield encoder(utterance.samples(), RATE).astype(float).round(3).tolist()
                advance(1)

    utterances, left_out = [], []
    detected = map_recordings(detect, recordings, ("phrases",), "Finding speech", cache)
    for recording, (stored_phrases, other_sounds) in zip(recordings, detected, strict=True):
        phrases = [vad.Phrase(*fields) for fields in stored_phrases]
        utterances += [Segment(recording, phrase) for phrase in vad.cut_at_long_pauses(phrases, 0.0)]
        left_out += [LeftOut(recording.path, start, end, NOT_SPEECH) for start, end in other_sounds]

    # Where folders or sidecars name speakers, each speaker is clustered separately.
    embeddings = cached_map(utterances, lambda utterance: ("voice", utterance.key), embed, cache)
    for speaker in {utterance.recording.speaker for utterance in utterances}:
        own = [index for index, utterance in enumerate(utterances) if utterance.recording.speaker == speaker]
        voices = cluster_speakers([embeddings[index] for index in own], [utterances[index].seconds for index in own])
        for index, voice in zip(own, voices, strict=True):
            utterances[index].voice = voice

    segments = []
    for (_, voice), group in groupby(utterances, lambda utterance: (utterance.recording.path, utterance.voice)):
        turn = list(group)
        phrases = vad.cut_at_long_pauses([utterance.phrase for utterance in turn], shortest)
        segments += [Segment(turn[0].recording, phrase, voice=voice) for phrase in phrases]
    return segments, left_out


class _Transcriber:
    """Cached transcription and language identification of segments.

    Given the wrong language, Whisper translates or invents text, with high confidence. But its language identification
    is often wrong on short or accented speech. So a segment counts as another language only if the expected language
    is improbable, and Whisper also transcribes the segment more confidently in the language that it identified.
    """

    def __init__(self, asr: LabellingASR, cache: Path) -> None:
        self._asr = asr
        self._model = model_key(asr.name)
        self._cache = cache

    def transcribe(self, segments: Sequence[Segment], code: str, title: str | None = None) -> list[Transcript]:
        """`title` names the progress bar of a secondary pass."""

        def compute(missing: list[Segment]) -> Iterator[Transcript]:
            if len(missing) < len(segments) and not title:
                done = len(segments) - len(missing)
                console.info(f"Resuming: {done:,} of {len(segments):,} segments are already transcribed.")
            size = self._asr.batch_size
            with console.progress(title or "Transcribing", len(missing)) as advance, audio.reading_forward():
                for start in range(0, len(missing), size):
                    batch = missing[start : start + size]
                    yield from self._asr.transcribe([segment.samples() for segment in batch], code)
                    advance(len(batch))

        results = cached_map(segments, lambda item: ("transcript", self._model, code, item.key), compute, self._cache)
        return [Transcript(*fields) for fields in results]

    def detect_language(self, segments: Sequence[Segment]) -> str:
        sample = _language_sample(segments)
        means: dict[str, float] = defaultdict(float)
        for probabilities in self._identify(sample):
            for code, probability in probabilities.items():
                means[code] += probability / len(sample)
        code = _likeliest(means)
        advice = "--language overrides that, or in training speech.language."
        if means[code] < CONFIDENT:
            console.warn(f"the language is taken as {code}, with a probability of only {means[code]:.0%}. {advice}")
        else:
            console.info(f"The language is detected as {code}. {advice}")
        return code

    def check_language(self, segments: Sequence[Segment], code: str) -> None:
        """Raise if no sampled segment is clearly in this language, and at least half are in other languages."""
        sample = _language_sample(segments)
        if any(_probability_of(code, probabilities) >= CONFIDENT for probabilities in self._identify(sample)):
            return
        others = self.other_languages(sample, self.transcribe(sample, code, "Checking the language"), code)
        if len(others) >= len(sample) / 2:
            ((detected, _),) = Counter(language for language, _ in others.values()).most_common(1)
            example = next(text for language, text in others.values() if language == detected)
            raise UserError(
                f'The language is given as {code}, but {self._asr.name} detects {detected} ("{example}"), so the '
                "transcripts would be invented. Correct --language (in training, speech.language), or leave it out.",
                f"If the speech really is {code}, run `label` with --language {code} --no-language-check.",
            )

    def other_languages(
        self, segments: Sequence[Segment], transcripts: Sequence[Transcript], code: str
    ) -> dict[int, tuple[str, str]]:
        """The language and text of each segment, by index, that is not in the language `code` of `transcripts`."""
        suspects = defaultdict(list)
        for index, transcript in enumerate(transcripts):
            if transcript.fault != NOT_SPEECH and _probability_of(code, transcript.languages) < IMPROBABLE:
                suspects[_likeliest(transcript.languages)].append(index)

        others = {}
        for language, indices in suspects.items():
            retries = self.transcribe([segments[index] for index in indices], language, f"Trying {language}")
            for index, retry in zip(indices, retries, strict=True):
                first = transcripts[index]
                if not retry.fault and (first.fault == LOOP or retry.confidence > first.confidence):
                    others[index] = (language, retry.text)
        return others

    def _identify(self, segments: Sequence[Segment]) -> list[dict[str, float]]:
        def compute(missing: list[Segment]) -> list[dict[str, float]]:
            with audio.reading_forward():
                return self._asr.in_batches(self._asr.detect_languages, [segment.samples() for segment in missing])

        return cached_map(segments, lambda segment: ("languages", self._model, segment.key), compute, self._cache)


def _language_sample(segments: Sequence[Segment]) -> list[Segment]:
    """The longest segment in each of several equal parts of the audio."""
    parts = np.array_split(np.arange(len(segments)), min(LANGUAGE_SAMPLE_SIZE, len(segments)))
    return [max((segments[index] for index in part), key=lambda segment: segment.seconds) for part in parts]


def _likeliest(probabilities: dict[str, float]) -> str:
    return max(probabilities, key=probabilities.__getitem__)


def _probability_of(code: str, probabilities: dict[str, float]) -> float:
    related = {code}.union(*(group for group in CLOSE_LANGUAGES if code in group))
    return sum(probabilities.get(language, 0) for language in related)


def _by_recording(segments: Sequence[Segment]) -> list[list[Segment]]:
    return [list(group) for _, group in groupby(segments, lambda segment: segment.recording.path)]


def _match_script(file: ScriptFile, segments: Sequence[Segment], code: str) -> None:
    """Replace each segment's text with the script's words, or give the segment a fault."""
    script = Script(file.text, code)
    found: set[int] = set()
    for group in _by_recording(segments):
        for segment, match in zip(group, match_to_script([segment.text for segment in group], script), strict=True):
            segment.fault = segment.fault or match.fault
            if not segment.fault:
                segment.text = script.text(match.words.start, match.words.stop)
                segment.confidence = match.agreement
                segment.boundary_score = script.boundary_score(match.words.stop)
                found.update(match.words)

    matched_seconds = sum(segment.seconds for segment in segments if not segment.fault)
    share = matched_seconds / sum(segment.seconds for segment in segments)
    if share < MIN_SHARE_IN_SCRIPT:
        raise UserError(
            f"Only {share:.0%} of the speech is found in {file.path}. Give the text that was read, check that its "
            f"language is {code}, or leave out the script."
        )
    console.info(f"Found {len(found):,} of the {console.count(len(script), 'word')} of {os.path.basename(file.path)}.")


def _join_into_clips(segments: list[Segment]) -> Iterator[Segment]:
    """Join one recording's segments, so that cuts fall at the ends of sentences where possible."""
    phrases, gains = [], []
    for segment, following in zip(segments, [*segments[1:], segments[-1]], strict=True):
        may_join = not (segment.fault or following.fault) and segment.voice == following.voice
        phrases.append(segment.phrase._replace(joins_next=segment.phrase.joins_next and may_join))
        gains.append(segment.boundary_score - CUT_THRESHOLD + PAUSE_WEIGHT * min(segment.phrase.pause_after, 1))

    previous_end = 0.0
    for group in vad.group_phrases(phrases, gains):
        parts = segments[group.start : group.stop]
        clip = parts[0]
        if not clip.fault:  # A segment with a fault is always alone in its group.
            phrase = vad.join_phrases([part.phrase for part in parts])
            phrase = vad.pad_to_shortest(phrase._replace(earliest=max(phrase.earliest, previous_end)))
            text = "".join(part.text + ("" if UNSPACED_END.search(part.text) else " ") for part in parts).strip()
            confidence = np.average([part.confidence for part in parts], weights=[part.seconds for part in parts])
            clip = Segment(clip.recording, phrase, text, float(confidence), voice=clip.voice)
            if round(clip.seconds, 2) < vad.SHORTEST_SECONDS and len(parts) < len(segments):
                clip.fault = TOO_SHORT
        previous_end = clip.phrase.end
        yield clip


def _rows(clips: Sequence[Segment], shared_fields: dict[str, str]) -> list[Row]:
    """The voice that speaks most is the recordings' speaker. Each other voice gets a speaker name and a flag."""
    seconds: dict[tuple[str, int], float] = defaultdict(float)
    for clip in clips:
        seconds[clip.recording.speaker, clip.voice] += clip.seconds
    voices = sorted(seconds, key=seconds.__getitem__, reverse=True)
    main_voices = dict(reversed(voices))
    others = [(speaker, voice) for speaker, voice in voices if voice != main_voices[speaker]]
    other_names = dict(zip(others, other_speaker_names(), strict=False))

    rows = []
    for clip in clips:
        other = other_names.get((clip.recording.speaker, clip.voice))
        fields = {
            "start": f"{clip.phrase.start:.2f}",
            "end": f"{clip.phrase.end:.2f}",
            "text": clip.text,
            "confidence": f"{clip.confidence:.2f}",
            "flag": SECOND_SPEAKER if other else "",
            "speaker": other or clip.recording.speaker or (MAIN_SPEAKER if other_names else ""),
        }
        rows.append(Row(clip.recording, fields | shared_fields))
    return rows
