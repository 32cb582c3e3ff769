"""From recordings to transcribed clips."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np
import torch

from audiotrain.corpus.clip import Clip
from audiotrain.labelling.rows import MAIN_SPEAKER, SECOND_SPEAKER, LeftOut, Row, model_labelled, other_speaker_names
from audiotrain.labelling.speech import cutting
from audiotrain.labelling.speech.languages import check_language, detect_language, other_languages
from audiotrain.labelling.speech.matching import match_to_script
from audiotrain.labelling.speech.pieces import TextChunk, find_phrases, transcribe, voices_of
from audiotrain.labelling.speech.recogniser import NOT_SPEECH, Recogniser
from audiotrain.labelling.speech.script import UNSPACED_END, Script, finality_of
from audiotrain.labelling.speech.voices import speakers_of
from audiotrain.labelling.speech.whisper import standard_code
from audiotrain.utils import console
from audiotrain.utils.errors import UserError
from audiotrain.utils.pretrained import public_name

MIN_SHARE_IN_SCRIPT = 0.2
PAUSE_WEIGHT = 0.2  # Between two cuts that the text likes equally, the longer pause wins.
TOO_SHORT = "too short, with no speech beside it"
OTHER_LANGUAGE = "in another language"

TTSModel = tuple[str, int]  # A recording's `speaker`, and a piece's `voice`.


@dataclass(frozen=True)
class ScriptFile:
    path: str
    text: str


def label_speech(
    recordings: Sequence[Clip],
    recogniser: Recogniser,
    language: str | None,
    script: ScriptFile | None,
    cache: Path,
    language_check: bool = True,
) -> tuple[list[Row], list[LeftOut]]:
    code = recogniser.code_of(language) if language else None  # Before the minutes that the rest takes.
    # With a script the pieces are as short as the pauses allow, so that a slip or a heading costs little beside it.
    pieces, left_out = pieces_of(recordings, 0.0 if script else cutting.SHORTEST_SECONDS, recogniser.device, cache)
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
) -> tuple[list[TextChunk], list[LeftOut]]:
    """Voices are compared before short utterances are joined, so that a short answer is not joined to its question."""
    utterances = []
    left_out = []
    for recording, (phrases, other_sounds) in zip(recordings, find_phrases(recordings, cache), strict=True):
        utterances += [TextChunk(recording, phrase) for phrase in cutting.cut_at_long_pauses(phrases, 0.0)]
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
        phrases = cutting.cut_at_long_pauses([utterance.phrase for utterance in turn], shortest)
        pieces += [TextChunk(turn[0].recording, phrase, voice=voice) for phrase in phrases]
    return pieces, left_out


def _language_for_rows(language: str | None, code: str) -> str:
    """As it was typed, where that says more than Whisper's code: pt-BR, or nb where Whisper has only no."""
    if not language or language.lower() == code:
        return code
    if language.lower().startswith(f"{code}-"):
        return language
    standard = standard_code(language)
    return standard if len(standard) <= 3 else code  # Anything longer is a language's name.


def _by_recording(pieces: Sequence[TextChunk]) -> list[list[TextChunk]]:
    groups = defaultdict(list)
    for piece in pieces:
        groups[piece.recording.path].append(piece)
    return list(groups.values())


def _take_words_from(file: ScriptFile, pieces: Sequence[TextChunk], code: str) -> None:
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


def _clips(pieces: list[TextChunk]) -> Iterator[TextChunk]:
    """One recording's pieces, joined so that the cuts fall at the ends of sentences where they can."""
    phrases = []
    for piece, following in zip(pieces, [*pieces[1:], pieces[-1]], strict=True):
        are_alike = not (piece.fault or following.fault) and piece.voice == following.voice
        phrases.append(piece.phrase._replace(joins_next=piece.phrase.joins_next and are_alike))
    gains = [piece.finality - 0.75 + PAUSE_WEIGHT * min(piece.phrase.pause_after, 1) for piece in pieces]

    previous_end = 0.0
    for group in cutting.grouped(phrases, gains):
        clip = _joined(pieces[group.start : group.stop], previous_end)
        previous_end = clip.phrase.end
        is_all_there_is = len(group) == len(pieces)
        if round(clip.seconds, 2) < cutting.SHORTEST_SECONDS and not (clip.fault or is_all_there_is):
            clip.fault = TOO_SHORT
        yield clip


def _joined(pieces: list[TextChunk], previous_end: float) -> TextChunk:
    first = pieces[0]
    if first.fault:
        return first
    phrase = cutting.joined([piece.phrase for piece in pieces])
    phrase = cutting.padded(phrase._replace(earliest=max(phrase.earliest, previous_end)))
    text = "".join(piece.text if UNSPACED_END.search(piece.text) else piece.text + " " for piece in pieces).strip()
    confidence = np.average([piece.confidence for piece in pieces], weights=[piece.seconds for piece in pieces])
    return TextChunk(first.recording, phrase, text, float(confidence), voice=first.voice)


def _other_speakers(clips: Sequence[TextChunk]) -> dict[TTSModel, str]:
    """A name for each voice that is not the main one of its recordings, which is the voice that speaks most."""
    seconds: dict[TTSModel, float] = defaultdict(float)
    for clip in clips:
        seconds[clip.recording.speaker, clip.voice] += clip.seconds
    voices = sorted(seconds, key=seconds.__getitem__, reverse=True)
    main_voices = dict(reversed(voices))
    others = [(speaker, voice) for speaker, voice in voices if voice != main_voices[speaker]]
    return dict(zip(others, other_speaker_names(), strict=False))


def _fields(clip: TextChunk, other_speakers: dict[TTSModel, str]) -> dict[str, str]:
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
