"""From recordings to transcribed clips."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from audiotrain import console
from audiotrain.corpus.clip import Clip
from audiotrain.errors import UserError
from audiotrain.labelling.rows import LeftOut, Row, model_labelled
from audiotrain.labelling.speech import cutting
from audiotrain.labelling.speech.matching import match_to_script
from audiotrain.labelling.speech.pieces import Piece, detect_language, find_phrases, transcribe, voices_of
from audiotrain.labelling.speech.recogniser import NOT_SPEECH, Recogniser
from audiotrain.labelling.speech.script import UNSPACED_END, Script, finality_of
from audiotrain.labelling.speech.voices import MissingEncoder, other_voices
from audiotrain.pretrained import public_name

NAMING_A_LANGUAGE = "--language overrides that, or in training speech.language."
SURE_OF_LANGUAGE = 0.6
MIN_SHARE_IN_SCRIPT = 0.2
PAUSE_WEIGHT = 0.2  # Between two cuts that the text likes equally, the longer pause wins.
TOO_SHORT = "too short, with no speech beside it"
SECOND_SPEAKER = "second speaker"


@dataclass(frozen=True)
class ScriptFile:
    path: str
    text: str


def label_speech(
    recordings: Sequence[Clip], recogniser: Recogniser, language: str | None, script: ScriptFile | None, cache: Path
) -> tuple[list[Row], list[LeftOut]]:
    code = recogniser.code_of(language) if language else None  # Before the minutes that the rest takes.
    # With a script the pieces are as short as the pauses allow, so that a slip or a heading costs little beside it.
    pieces, left_out = _pieces_of(recordings, 0.0 if script else cutting.SHORTEST_SECONDS, cache)
    if not pieces:
        return [], left_out
    code = code or _detected_language(pieces, recogniser)

    for piece, transcript in zip(pieces, transcribe(pieces, recogniser, code, cache), strict=True):
        piece.text, piece.confidence, piece.fault = transcript
        piece.finality = finality_of(piece.text)
    maker = public_name(recogniser.name)
    if script:
        _take_words_from(script, pieces, code)
        maker += ", matched to a script"
    _flag_other_voices([piece for piece in pieces if not piece.fault], recogniser, cache)

    shared = {"language": language if language and language.lower().startswith(f"{code}-") else code}
    shared |= model_labelled(maker)
    has_other_voice = any(piece.is_other_voice for piece in pieces)
    rows = []
    for its_pieces in _by_recording(pieces):
        for clip in _clips(its_pieces):
            if clip.fault:
                left_out.append(LeftOut(clip.recording.path, clip.phrase.start, clip.phrase.end, clip.fault, clip.text))
            else:
                rows.append(Row(clip.recording, _fields(clip, has_other_voice) | shared))
    return rows, sorted(left_out)


def _pieces_of(recordings: Sequence[Clip], shortest: float, cache: Path) -> tuple[list[Piece], list[LeftOut]]:
    pieces = []
    left_out = []
    for recording, (phrases, other_sounds) in zip(recordings, find_phrases(recordings, cache), strict=True):
        pieces += [Piece(recording, phrase) for phrase in cutting.cut_at_long_pauses(phrases, shortest)]
        left_out += [LeftOut(recording.path, start, end, NOT_SPEECH) for start, end in other_sounds]
    return pieces, left_out


def _detected_language(pieces: Sequence[Piece], recogniser: Recogniser) -> str:
    code, probability = detect_language(pieces, recogniser)
    if probability < SURE_OF_LANGUAGE:
        console.note(f"the language is taken as {code}, but only at {probability:.0%}. {NAMING_A_LANGUAGE}")
    else:
        console.say(f"The language is detected as {code}. {NAMING_A_LANGUAGE}")
    return code


def _by_recording(pieces: Sequence[Piece]) -> list[list[Piece]]:
    groups = defaultdict(list)
    for piece in pieces:
        groups[piece.recording.path].append(piece)
    return list(groups.values())


def _take_words_from(file: ScriptFile, pieces: Sequence[Piece], code: str) -> None:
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
    console.say(f"Found {len(read):,} of the {console.count(len(script), 'word')} of {os.path.basename(file.path)}.")


def _flag_other_voices(pieces: Sequence[Piece], recogniser: Recogniser, cache: Path) -> None:
    """Where folders or sidecars name the speakers, each one's recordings are judged by themselves."""
    try:
        embeddings = voices_of(pieces, recogniser.device, cache)
    except MissingEncoder as error:
        console.note(f"a second speaker is not looked for. {error}")
        return
    for speaker in {piece.recording.speaker for piece in pieces}:
        own = [index for index, piece in enumerate(pieces) if piece.recording.speaker == speaker]
        flags = other_voices([embeddings[index] for index in own], [pieces[index].seconds for index in own])
        for index, is_other in zip(own, flags, strict=True):
            pieces[index].is_other_voice = is_other


def _clips(pieces: list[Piece]) -> Iterator[Piece]:
    """One recording's pieces, joined so that the cuts fall at the ends of sentences where they can."""
    phrases = []
    for piece, following in zip(pieces, [*pieces[1:], pieces[-1]], strict=True):
        are_alike = not (piece.fault or following.fault) and piece.is_other_voice == following.is_other_voice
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


def _joined(pieces: list[Piece], previous_end: float) -> Piece:
    first = pieces[0]
    if first.fault:
        return first
    phrase = cutting.joined([piece.phrase for piece in pieces])
    phrase = cutting.padded(phrase._replace(earliest=max(phrase.earliest, previous_end)))
    text = "".join(piece.text if UNSPACED_END.search(piece.text) else piece.text + " " for piece in pieces).strip()
    confidence = np.average([piece.confidence for piece in pieces], weights=[piece.seconds for piece in pieces])
    return Piece(first.recording, phrase, text, float(confidence), is_other_voice=first.is_other_voice)


def _fields(clip: Piece, names_speakers: bool) -> dict[str, str]:
    """Another voice is also another speaker, so that the main one does not learn from it."""
    speaker = clip.recording.speaker or ("main" if names_speakers else "")
    return {
        "start": f"{clip.phrase.start:.2f}",
        "end": f"{clip.phrase.end:.2f}",
        "text": clip.text,
        "confidence": f"{clip.confidence:.2f}",
        "flag": SECOND_SPEAKER if clip.is_other_voice else "",
        "speaker": "other" if clip.is_other_voice else speaker,
    }
