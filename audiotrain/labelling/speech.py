"""The passes over the audio: cutting recordings into pieces, and hearing each. Slow results are cached."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from audiotrain import audio
from audiotrain.corpus.clip import Clip
from audiotrain.labelling import vad
from audiotrain.labelling.asr import LOOP, NOT_SPEECH, LabellingASR, Transcript, standard_code
from audiotrain.labelling.base import (
    MAIN_SPEAKER,
    SECOND_SPEAKER,
    LeftOut,
    Row,
    identity_of_model,
    model_labelled,
    once_each,
    other_speaker_names,
)
from audiotrain.labelling.script import UNSPACED_END, Script, finality_of, match_to_script
from audiotrain.labelling.speakers import SpeakerEncoder, speakers_of
from audiotrain.labelling.vad import RATE, Phrase, Stretch, activity_of, phrases_of
from audiotrain.utils import console
from audiotrain.utils.errors import UserError
from audiotrain.utils.pretrained import public_name

TRANSCRIBING = "Transcribing"
EMBEDDINGS_CACHED_TOGETHER = 32


@dataclass
class Segment:
    """A stretch of speech that is transcribed by itself. A clip is one piece, or several in a row."""

    recording: Clip
    phrase: Phrase
    text: str = ""
    confidence: float = 0.0
    finality: float = 0.0  # Whether its text ends a sentence: see `finality_of`.
    fault: str = ""  # Why it is left out.
    voice: int = 0  # Tells apart the speakers among the recordings that have one `speaker`.

    @property
    def seconds(self) -> float:
        return self.phrase.end - self.phrase.start

    @property
    def identity(self) -> tuple[bytes, float, float]:
        return self.recording.recording, self.phrase.start, self.phrase.end

    def samples(self) -> np.ndarray:
        return self.recording.read(RATE, self.phrase.start, round(self.seconds * RATE))


def find_phrases(recordings: Sequence[Clip], cache: Path) -> list[tuple[list[Phrase], list[Stretch]]]:
    """For each recording, what `phrases_of` gives."""

    def work(missing: list[Clip]) -> Iterator[list[Any]]:
        with console.progress("Finding speech", sum(recording.duration for recording in missing)) as advance:
            for recording in missing:
                yield [phrases_of(activity_of(recording, advance), recording.duration)]

    results = once_each(recordings, lambda recording: ("phrases", recording.recording), work, cache)
    return [([Phrase(*fields) for fields in phrases], other_sounds) for phrases, other_sounds in results]


def languages_of(pieces: Sequence[Segment], recogniser: LabellingASR, cache: Path) -> list[dict[str, float]]:
    """For each piece, the probabilities of the likeliest languages."""

    def work(missing: list[Segment]) -> Iterator[list[dict[str, float]]]:
        with audio.reading_forward():
            yield recogniser.languages_of([piece.samples() for piece in missing])

    model = identity_of_model(recogniser.name)
    return once_each(pieces, lambda piece: ("languages", model, piece.identity), work, cache)


def transcribe(
    pieces: Sequence[Segment], recogniser: LabellingASR, code: str, cache: Path, title: str = TRANSCRIBING
) -> list[Transcript]:
    def work(missing: list[Segment]) -> Iterator[list[Transcript]]:
        if len(missing) < len(pieces) and title == TRANSCRIBING:
            console.info(f"Carrying on: {len(pieces) - len(missing):,} of {len(pieces):,} pieces are transcribed.")
        for batch in _batches(missing, recogniser.batch_size, title):
            yield recogniser.transcribe([piece.samples() for piece in batch], code)

    model = identity_of_model(recogniser.name)
    results = once_each(pieces, lambda piece: ("transcript", model, code, piece.identity), work, cache)
    return [Transcript(*fields) for fields in results]


def voices_of(pieces: Sequence[Segment], device: torch.device, cache: Path) -> list[list[float]]:
    """Each piece's speaker embedding."""

    def work(missing: list[Segment]) -> Iterator[list[list[float]]]:
        encoder = SpeakerEncoder(device)
        for batch in _batches(missing, EMBEDDINGS_CACHED_TOGETHER, "Comparing voices"):
            yield [encoder(piece.samples(), RATE).astype(float).round(3).tolist() for piece in batch]

    return once_each(pieces, lambda piece: ("voice", piece.identity), work, cache)


def _batches(pieces: list[Segment], size: int, title: str) -> Iterator[list[Segment]]:
    waiting = iter(pieces)
    with console.progress(title, len(pieces)) as advance, audio.reading_forward():
        for _ in range(0, len(pieces), size):
            batch = list(islice(waiting, size))
            yield batch
            advance(len(batch))


NAMING_A_LANGUAGE = "--language overrides that, or in training speech.language."
PIECES_SAMPLED = 8
SURE_OF_LANGUAGE = 0.6
IMPROBABLE = 0.02
# Languages that sound so alike that Whisper takes one for another. None of a group is held against the rest.
CLOSE_LANGUAGES = (
    {"hi", "ur", "pa", "sd", "ne", "sa"}, {"bn", "as"}, {"id", "ms", "jw", "su"}, {"sr", "hr", "bs"}, {"no", "nn"},
    {"zh", "yue"}, {"th", "lo"}, {"fa", "tg"}, {"tr", "az", "tk"}, {"tt", "ba", "kk"}, {"bg", "mk"}, {"ru", "be"},
    {"nl", "af"}, {"de", "lb", "yi"}, {"is", "fo"}, {"es", "gl"}, {"pt", "gl"}, {"ca", "oc"}, {"fr", "ht"},
)  # fmt: skip


def detect_language(pieces: Sequence[Segment], recogniser: LabellingASR, cache: Path) -> str:
    sample = _sample_of(pieces)
    totals: dict[str, float] = defaultdict(float)
    for probabilities in languages_of(sample, recogniser, cache):
        for code, probability in probabilities.items():
            totals[code] += probability / len(sample)
    code = _likeliest(totals)
    if totals[code] < SURE_OF_LANGUAGE:
        console.warn(f"the language is taken as {code}, but only at {totals[code]:.0%}. {NAMING_A_LANGUAGE}")
    else:
        console.info(f"The language is detected as {code}. {NAMING_A_LANGUAGE}")
    return code


def check_language(pieces: Sequence[Segment], recogniser: LabellingASR, code: str, cache: Path) -> None:
    """Refuse a language that no piece of a sample is surely in, if at least half of the sample is in others."""
    sample = _sample_of(pieces)
    if any(_probability_of(code, found) >= SURE_OF_LANGUAGE for found in languages_of(sample, recogniser, cache)):
        return
    transcripts = transcribe(sample, recogniser, code, cache, "Checking the language")
    others = other_languages(sample, transcripts, recogniser, code, cache)
    if len(others) >= len(sample) / 2:
        ((heard, _),) = Counter(language for language, _ in others.values()).most_common(1)
        example = next(text for language, text in others.values() if language == heard)
        raise UserError(
            f'The language is given as {code}, but {recogniser.name} hears {heard} ("{example}"). The words '
            "would be invented. Correct --language (in training, speech.language), or leave it out.",
            f"If the speech really is {code}, run `label` with --language {code} --no-language-check.",
        )


def other_languages(
    pieces: Sequence[Segment], transcripts: Sequence[Transcript], recogniser: LabellingASR, code: str, cache: Path
) -> dict[int, tuple[str, str]]:
    """By index, the language and the words of each piece that is not in the language of `transcripts`."""
    suspects = defaultdict(list)
    for index, transcript in enumerate(transcripts):
        if transcript.fault != NOT_SPEECH and _probability_of(code, transcript.languages) < IMPROBABLE:
            suspects[_likeliest(transcript.languages)].append(index)

    others = {}
    for language, indices in suspects.items():
        rivals = transcribe([pieces[index] for index in indices], recogniser, language, cache, f"Trying {language}")
        for index, rival in zip(indices, rivals, strict=True):
            first = transcripts[index]
            if not rival.fault and (first.fault == LOOP or rival.confidence > first.confidence):
                others[index] = (language, rival.text)
    return others


def _sample_of(pieces: Sequence[Segment]) -> list[Segment]:
    """The longest piece in each of several parts of the audio."""
    parts = np.array_split(np.arange(len(pieces)), min(PIECES_SAMPLED, len(pieces)))
    return [max((pieces[index] for index in part), key=lambda piece: piece.seconds) for part in parts]


def _likeliest(probabilities: dict[str, float]) -> str:
    return max(probabilities, key=probabilities.__getitem__)


def _probability_of(code: str, probabilities: dict[str, float]) -> float:
    alike = {code}.union(*(group for group in CLOSE_LANGUAGES if code in group))
    return sum(probabilities.get(language, 0) for language in alike)


MIN_SHARE_IN_SCRIPT = 0.2
PAUSE_WEIGHT = 0.2  # Between two cuts that the text likes equally, the longer pause wins.
TOO_SHORT = "too short, with no speech beside it"
OTHER_LANGUAGE = "in another language"

SpeakerKey = tuple[str, int]  # A recording's `speaker`, and a piece's `voice`.


@dataclass(frozen=True)
class ScriptFile:
    path: str
    text: str


def label_speech(
    recordings: Sequence[Clip],
    recogniser: LabellingASR,
    language: str | None,
    script: ScriptFile | None,
    cache: Path,
    language_check: bool = True,
) -> tuple[list[Row], list[LeftOut]]:
    code = recogniser.code_of(language) if language else None  # Before the minutes that the rest takes.
    # With a script the pieces are as short as the pauses allow, so that a slip or a heading costs little beside it.
    pieces, left_out = pieces_of(recordings, 0.0 if script else vad.SHORTEST_SECONDS, recogniser.device, cache)
    if not pieces:
        return [], left_out
    if code and language_check:
        check_language(pieces, recogniser, code, cache)
    code = code or detect_language(pieces, recogniser, cache)

    transcripts = transcribe(pieces, recogniser, code, cache)
    for piece, transcript in zip(pieces, transcripts, strict=True):
        piece.text, piece.confidence, piece.fault, _ = transcript
        piece.finality = finality_of(piece.text)
    if language_check and not script:  # A script shows by itself which speech belongs.
        for index, (other, text) in other_languages(pieces, transcripts, recogniser, code, cache).items():
            pieces[index].fault, pieces[index].text = OTHER_LANGUAGE, f"{other}: {text}"
    maker = public_name(recogniser.name)
    if script:
        _take_words_from(script, pieces, code)
        maker += ", matched to a script"

    shared = {"language": _language_for_rows(language, code)}
    shared |= model_labelled(maker)
    clips = [clip for its_pieces in _by_recording(pieces) for clip in _clips(its_pieces)]
    for clip in clips:
        if clip.fault:
            left_out.append(LeftOut(clip.recording.path, clip.phrase.start, clip.phrase.end, clip.fault, clip.text))
    clips = [clip for clip in clips if not clip.fault]
    other_speakers = _other_speakers(clips)
    return [Row(clip.recording, _fields(clip, other_speakers) | shared) for clip in clips], sorted(left_out)


def pieces_of(
    recordings: Sequence[Clip], shortest: float, device: torch.device, cache: Path
) -> tuple[list[Segment], list[LeftOut]]:
    """Voices are compared before short utterances are joined, so that a short answer is not joined to its question."""
    utterances = []
    left_out = []
    for recording, (phrases, other_sounds) in zip(recordings, find_phrases(recordings, cache), strict=True):
        utterances += [Segment(recording, phrase) for phrase in vad.cut_at_long_pauses(phrases, 0.0)]
        left_out += [LeftOut(recording.path, start, end, NOT_SPEECH) for start, end in other_sounds]
    embeddings = voices_of(utterances, device, cache)
    # Where folders or sidecars name the speakers, each speaker's recordings are judged by themselves.
    for speaker in {utterance.recording.speaker for utterance in utterances}:
        own = [index for index, utterance in enumerate(utterances) if utterance.recording.speaker == speaker]
        voices = speakers_of([embeddings[index] for index in own], [utterances[index].seconds for index in own])
        for index, voice in zip(own, voices, strict=True):
            utterances[index].voice = voice

    pieces = []
    for (_, voice), group in groupby(utterances, lambda utterance: (utterance.recording.path, utterance.voice)):
        turn = list(group)
        phrases = vad.cut_at_long_pauses([utterance.phrase for utterance in turn], shortest)
        pieces += [Segment(turn[0].recording, phrase, voice=voice) for phrase in phrases]
    return pieces, left_out


def _language_for_rows(language: str | None, code: str) -> str:
    """As it was typed, where that says more than Whisper's code: pt-BR, or nb where Whisper has only no."""
    if not language or language.lower() == code:
        return code
    if language.lower().startswith(f"{code}-"):
        return language
    standard = standard_code(language)
    return standard if len(standard) <= 3 else code  # Anything longer is a language's name.


def _by_recording(pieces: Sequence[Segment]) -> list[list[Segment]]:
    groups = defaultdict(list)
    for piece in pieces:
        groups[piece.recording.path].append(piece)
    return list(groups.values())


def _take_words_from(file: ScriptFile, pieces: Sequence[Segment], code: str) -> None:
    script = Script(file.text, code)
    read: set[int] = set()
    for its_pieces in _by_recording(pieces):
        matches = match_to_script([piece.text for piece in its_pieces], script)
        for piece, match in zip(its_pieces, matches, strict=True):
            piece.fault = piece.fault or match.fault
            if not piece.fault:
                piece.text = script.text(match.words.start, match.words.stop)
                piece.confidence = match.agreement
                piece.finality = script.finality(match.words.stop)
                read.update(match.words)

    share = sum(piece.seconds for piece in pieces if not piece.fault) / sum(piece.seconds for piece in pieces)
    if share < MIN_SHARE_IN_SCRIPT:
        raise UserError(
            f"Only {share:.0%} of the speech is found in {file.path}. Give the text that was read, check that its "
            f"language is {code}, or leave out the script."
        )
    console.info(f"Found {len(read):,} of the {console.count(len(script), 'word')} of {os.path.basename(file.path)}.")


def _clips(pieces: list[Segment]) -> Iterator[Segment]:
    """One recording's pieces, joined so that the cuts fall at the ends of sentences where they can."""
    phrases = []
    for piece, following in zip(pieces, [*pieces[1:], pieces[-1]], strict=True):
        are_alike = not (piece.fault or following.fault) and piece.voice == following.voice
        phrases.append(piece.phrase._replace(joins_next=piece.phrase.joins_next and are_alike))
    gains = [piece.finality - 0.75 + PAUSE_WEIGHT * min(piece.phrase.pause_after, 1) for piece in pieces]

    previous_end = 0.0
    for group in vad.grouped(phrases, gains):
        clip = _joined(pieces[group.start : group.stop], previous_end)
        previous_end = clip.phrase.end
        is_all_there_is = len(group) == len(pieces)
        if round(clip.seconds, 2) < vad.SHORTEST_SECONDS and not (clip.fault or is_all_there_is):
            clip.fault = TOO_SHORT
        yield clip


def _joined(pieces: list[Segment], previous_end: float) -> Segment:
    first = pieces[0]
    if first.fault:
        return first
    phrase = vad.join_phrases([piece.phrase for piece in pieces])
    phrase = vad.padded(phrase._replace(earliest=max(phrase.earliest, previous_end)))
    text = "".join(piece.text if UNSPACED_END.search(piece.text) else piece.text + " " for piece in pieces).strip()
    confidence = np.average([piece.confidence for piece in pieces], weights=[piece.seconds for piece in pieces])
    return Segment(first.recording, phrase, text, float(confidence), voice=first.voice)


def _other_speakers(clips: Sequence[Segment]) -> dict[SpeakerKey, str]:
    """A name for each voice that is not the main one of its recordings, which is the voice that speaks most."""
    seconds: dict[SpeakerKey, float] = defaultdict(float)
    for clip in clips:
        seconds[clip.recording.speaker, clip.voice] += clip.seconds
    voices = sorted(seconds, key=seconds.__getitem__, reverse=True)
    main_voices = dict(reversed(voices))
    others = [(speaker, voice) for speaker, voice in voices if voice != main_voices[speaker]]
    return dict(zip(others, other_speaker_names(), strict=False))


def _fields(clip: Segment, other_speakers: dict[SpeakerKey, str]) -> dict[str, str]:
    """Another voice is also another speaker, so that the main one does not learn from it."""
    other = other_speakers.get((clip.recording.speaker, clip.voice))
    return {
        "start": f"{clip.phrase.start:.2f}",
        "end": f"{clip.phrase.end:.2f}",
        "text": clip.text,
        "confidence": f"{clip.confidence:.2f}",
        "flag": SECOND_SPEAKER if other else "",
        "speaker": other or clip.recording.speaker or (MAIN_SPEAKER if other_speakers else ""),
    }
