"""Word and character error rates by Whisper."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import chain, islice

import jiwer
import numpy as np
import soxr
import torch

from audiotrain import console
from audiotrain.errors import UserError
from audiotrain.pretrained import load_pretrained, transformers_quieted
from audiotrain.randomness import random_state_kept, seeded
from audiotrain.text.spelling import spell_out

WHISPER_RATE = 16000
WHISPER_SECONDS = 30
SHORTEST_PART_SECONDS = 10  # Of a sound that is too long for Whisper.
PAUSE_SECONDS = 0.2
BATCH_SIZE = 8
FALLBACK = {"temperature": (0.0, 0.2, 0.4, 0.6, 0.8, 1.0), "compression_ratio_threshold": 1.35}
# Nobody says more than this, but Whisper can repeat itself without end.
TOKENS_PER_SECOND = 10
SPARE_TOKENS = 10
MAX_TOKENS = 400
WORD_CATEGORIES = ("L", "M", "N")  # Unicode's letters, marks and numbers.


class Listener:
    """Whisper, in a fixed language and with no hint of what was meant.

    It decodes greedily. As in its own recipe, a transcript that loops is decoded again at a higher temperature.
    """

    @transformers_quieted()
    def __init__(self, name: str, language: str, device: torch.device) -> None:
        from transformers import WhisperForConditionalGeneration, WhisperProcessor

        advice = "Give --asr a Whisper by hub name or folder."
        self.name = name
        with random_state_kept(device):
            self.model = load_pretrained(WhisperForConditionalGeneration, name, advice=advice).to(device)
        self.processor = WhisperProcessor.from_pretrained(name)
        self.options = self._language_options(language)

    def _language_options(self, language: str) -> dict[str, str]:
        config = self.model.generation_config
        if not getattr(config, "is_multilingual", False):
            return {}
        code = re.split("[-_]", language)[0].lower()
        if f"<|{code}|>" not in config.lang_to_id:
            raise UserError(f"{self.name} does not know the model's language, {language}, so it cannot judge it.")
        return {"language": code, "task": "transcribe"}

    @torch.no_grad()
    @transformers_quieted()
    def __call__(self, sounds: Sequence[np.ndarray], rate: int, title: str = "Listening") -> list[str]:
        """Each sound's transcript. `title` names the progress bar."""
        by_sound = [split_at_pauses(soxr.resample(sound, rate, WHISPER_RATE)) for sound in sounds]
        parts = list(chain.from_iterable(by_sound))
        heard: list[str] = []
        with console.progress(title, len(parts)) as advance:
            for start in range(0, len(parts), BATCH_SIZE):
                batch = parts[start : start + BATCH_SIZE]
                heard += self._transcribe(batch)
                advance(len(batch))
        in_order = iter(heard)
        return [" ".join(islice(in_order, len(its_parts))) for its_parts in by_sound]

    def _transcribe(self, batch: list[np.ndarray]) -> list[str]:
        device = self.model.device
        features = self.processor(batch, sampling_rate=WHISPER_RATE, return_tensors="pt").input_features
        features = features.to(device, self.model.dtype)
        longest = max(map(len, batch))
        token_limit = min(SPARE_TOKENS + round(TOKENS_PER_SECOND * longest / WHISPER_RATE), MAX_TOKENS)
        with seeded(device, 0):  # The fallback samples.
            ids = self.model.generate(features, max_new_tokens=token_limit, **self.options, **FALLBACK)
        return [text.strip() for text in self.processor.batch_decode(ids, skip_special_tokens=True)]


def split_at_pauses(samples: np.ndarray) -> list[np.ndarray]:
    """Parts that Whisper can hear whole. Each cut is at the quietest moment that leaves neither side short."""
    longest = WHISPER_SECONDS * WHISPER_RATE
    shortest = SHORTEST_PART_SECONDS * WHISPER_RATE
    pause = round(PAUSE_SECONDS * WHISPER_RATE)
    parts = []
    while len(samples) > longest:
        stretch = samples[shortest : min(longest, len(samples) - shortest)]
        energy_so_far = np.cumsum(np.square(stretch, dtype=np.float64))
        quietest = int(np.argmin(energy_so_far[pause:] - energy_so_far[:-pause]))
        cut = shortest + quietest + pause // 2
        parts.append(samples[:cut])
        samples = samples[cut:]
    return [*parts, samples]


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
