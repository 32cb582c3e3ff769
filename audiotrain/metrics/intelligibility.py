"""Word and character error rates by Whisper."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import chain, islice

import jiwer
import numpy as np
import soxr
import torch

from audiotrain.labelling.speech.whisper import MAX_TOKENS, RATE, SPARE_TOKENS, Whisper, repeats_itself
from audiotrain.text.spelling import spell_out
from audiotrain.utils import console
from audiotrain.utils.pretrained import transformers_quieted
from audiotrain.utils.randomness import seeded

BATCH_SIZE = 8
TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
WORD_CATEGORIES = ("L", "M", "N")  # Unicode's letters, marks and numbers.


class Listener(Whisper):
    """Whisper, in a fixed language and with no hint of what was meant.

    It decodes greedily. As in its own recipe, a transcript that loops is decoded again at a higher temperature.
    """

    def __init__(self, name: str, language: str, device: torch.device) -> None:
        super().__init__(name, device)
        self.code = self.code_of(language) if self.languages else "en"
        self.options = {"language": self.code, "task": "transcribe"} if self.languages else {}

    @torch.no_grad()
    @transformers_quieted()
    def __call__(self, sounds: Sequence[np.ndarray], rate: int, title: str = "Listening") -> list[str]:
        """Each sound's transcript. `title` names the progress bar."""
        by_sound = self.parts_of([soxr.resample(sound, rate, RATE) for sound in sounds], self.code)
        parts = list(chain.from_iterable(by_sound))
        heard: list[str] = []
        with console.progress(title, len(parts)) as advance:
            for start in range(0, len(parts), BATCH_SIZE):
                batch = parts[start : start + BATCH_SIZE]
                heard += self.in_batches(self._transcribe, batch)
                advance(len(batch))
        in_order = iter(heard)
        return [" ".join(islice(in_order, len(its_parts))) for its_parts in by_sound]

    def _transcribe(self, batch: Sequence[np.ndarray]) -> list[str]:
        features = self.features_of(batch)
        seconds = max(map(len, batch)) / RATE
        limit = min(SPARE_TOKENS + round(self.tokens_per_second(self.code) * seconds), MAX_TOKENS)
        texts = [""] * len(batch)
        rows = list(range(len(batch)))
        with seeded(self.device, 0):  # Any temperature above 0 samples.
            for temperature in TEMPERATURES:
                ids = self.model.generate(features[rows], max_new_tokens=limit, temperature=temperature, **self.options)
                for row, text in zip(rows, self.processor.batch_decode(ids, skip_special_tokens=True), strict=True):
                    texts[row] = text.strip()
                rows = [row for row in rows if repeats_itself(texts[row])]
                if not rows:
                    break
        return texts


def comparable(text: str, language: str, digit_by_digit: bool = False) -> str:
    """Spelled out, in lower case and without punctuation."""
    spelled = spell_out(text, language, digit_by_digit).replace("'", "")
    spaced = "".join(character if _is_in_words(character) else " " for character in spelled)
    return " ".join(spaced.split())


def _is_in_words(character: str) -> bool:
    return unicodedata.category(character).startswith(WORD_CATEGORIES)


def error_rates(texts: Sequence[str], transcripts: Sequence[str], language: str) -> dict[str, float]:
    """The transcripts' errors over all words of the texts, and over all their characters."""
    references = [comparable(text, language) for text in texts]
    hypotheses = [
        _nearer_reading(transcript, reference, language)
        for transcript, reference in zip(transcripts, references, strict=True)
    ]
    return {"wer": float(jiwer.wer(references, hypotheses)), "cer": float(jiwer.cer(references, hypotheses))}


def _nearer_reading(transcript: str, reference: str, language: str) -> str:
    """Whisper writes "1234" for both "one two three four" and the number, so the nearer of the two readings counts."""
    as_numbers = comparable(transcript, language)
    as_digits = comparable(re.sub("[.,:-]", " ", transcript), language, digit_by_digit=True)
    return min(as_numbers, as_digits, key=lambda reading: jiwer.wer(reference, reading))
