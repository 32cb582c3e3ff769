"""The passes over the audio: cutting recordings into pieces, and hearing each. Slow results are cached."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from audiotrain import audio
from audiotrain.corpus.clip import Clip
from audiotrain.labelling.memory import identity_of_model, once_each
from audiotrain.labelling.speech.activity import RATE, activity_of
from audiotrain.labelling.speech.phrases import Phrase, Stretch, phrases_of
from audiotrain.labelling.speech.recogniser import Recogniser, Transcript
from audiotrain.labelling.speech.voices import SpeakerEncoder
from audiotrain.utils import console

TRANSCRIBING = "Transcribing"
EMBEDDINGS_CACHED_TOGETHER = 32


@dataclass
class TextChunk:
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


def languages_of(pieces: Sequence[TextChunk], recogniser: Recogniser, cache: Path) -> list[dict[str, float]]:
    """For each piece, the probabilities of the likeliest languages."""

    def work(missing: list[TextChunk]) -> Iterator[list[dict[str, float]]]:
        with audio.reading_forward():
            yield recogniser.languages_of([piece.samples() for piece in missing])

    model = identity_of_model(recogniser.name)
    return once_each(pieces, lambda piece: ("languages", model, piece.identity), work, cache)


def transcribe(
    pieces: Sequence[TextChunk], recogniser: Recogniser, code: str, cache: Path, title: str = TRANSCRIBING
) -> list[Transcript]:
    def work(missing: list[TextChunk]) -> Iterator[list[Transcript]]:
        if len(missing) < len(pieces) and title == TRANSCRIBING:
            console.info(f"Carrying on: {len(pieces) - len(missing):,} of {len(pieces):,} pieces are transcribed.")
        for batch in _batches(missing, recogniser.batch_size, title):
            yield recogniser.transcribe([piece.samples() for piece in batch], code)

    model = identity_of_model(recogniser.name)
    results = once_each(pieces, lambda piece: ("transcript", model, code, piece.identity), work, cache)
    return [Transcript(*fields) for fields in results]


def voices_of(pieces: Sequence[TextChunk], device: torch.device, cache: Path) -> list[list[float]]:
    """Each piece's speaker embedding."""

    def work(missing: list[TextChunk]) -> Iterator[list[list[float]]]:
        encoder = SpeakerEncoder(device)
        for batch in _batches(missing, EMBEDDINGS_CACHED_TOGETHER, "Comparing voices"):
            yield [encoder(piece.samples(), RATE).astype(float).round(3).tolist() for piece in batch]

    return once_each(pieces, lambda piece: ("voice", piece.identity), work, cache)


def _batches(pieces: list[TextChunk], size: int, title: str) -> Iterator[list[TextChunk]]:
    waiting = iter(pieces)
    with console.progress(title, len(pieces)) as advance, audio.reading_forward():
        for _ in range(0, len(pieces), size):
            batch = list(islice(waiting, size))
            yield batch
            advance(len(batch))
