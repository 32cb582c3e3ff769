"""Word and character error rates by Whisper, for real audio, its codec round trip and the model."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jiwer
import numpy as np
import soxr
import torch

from audiotrain import audio, console
from audiotrain.bundle.voice import Voice
from audiotrain.corpus.clip import Clip
from audiotrain.data.sampler import evenly
from audiotrain.errors import UserError
from audiotrain.metrics.base import Metric, plug_in_scores
from audiotrain.metrics.randomness import random_state_kept, seeded
from audiotrain.pretrained import load_pretrained, transformers_quieted
from audiotrain.text.spelling import spell_out

WHISPER_RATE = 16000
WHISPER_SECONDS = 30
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
        transcripts: list[str] = []
        with console.progress(title, len(sounds)) as advance:
            for start in range(0, len(sounds), BATCH_SIZE):
                batch = [soxr.resample(sound, rate, WHISPER_RATE) for sound in sounds[start : start + BATCH_SIZE]]
                transcripts += self._transcribe(batch)
                advance(len(batch))
        return transcripts

    def _transcribe(self, batch: list[np.ndarray]) -> list[str]:
        device = self.model.device
        features = self.processor(batch, sampling_rate=WHISPER_RATE, return_tensors="pt").input_features
        longest = max(map(len, batch))
        token_limit = min(SPARE_TOKENS + round(TOKENS_PER_SECOND * longest / WHISPER_RATE), MAX_TOKENS)
        with seeded(device, 0):  # The fallback samples.
            ids = self.model.generate(features.to(device), max_new_tokens=token_limit, **self.options, **FALLBACK)
        return [text.strip() for text in self.processor.batch_decode(ids, skip_special_tokens=True)]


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


def evaluate(
    model: Voice, held_out: Sequence[Clip], listener: Listener, limit: int, seed: int, metrics: Sequence[Metric] = ()
) -> dict[str, Any]:
    """The rows real, codec and model on at most `limit` clips, and each clip's transcripts.

    The model says each text once, with its own defaults. Each of `metrics` adds its score to every row.
    """
    clips = evenly(_transcribable(held_out), limit)
    texts = [clip.text for clip in clips]
    rate = model.sample_rate
    with random_state_kept(model.device):
        real = [audio.read(clip.path, rate, clip.start, round(clip.duration * rate)) for clip in clips]
        sounds = {
            "real": real,
            "codec": [model.to_audio(model.to_tokens(sound)) for sound in real],
            "model": _speak(model, clips, seed),
        }
        transcripts = {row: listener(sounds[row], rate, f"Listening ({row})") for row in sounds}
        plugged_in = plug_in_scores(metrics, sounds, texts, rate)

    results: dict[str, Any] = {"asr": listener.name, "clips": len(clips)}
    for row in sounds:
        results[row] = error_rates(texts, transcripts[row], model.speaking.language) | plugged_in[row]
    results["transcripts"] = []
    for index, clip in enumerate(clips):
        by_row = {row: transcripts[row][index] for row in sounds}
        results["transcripts"].append({"path": clip.path, "speaker": clip.speaker, "text": clip.text, **by_row})
    return results


def _transcribable(held_out: Sequence[Clip]) -> list[Clip]:
    clips = [clip for clip in held_out if clip.duration <= WHISPER_SECONDS and any(map(str.isalnum, clip.text))]
    left_out = len(held_out) - len(clips)
    if left_out:
        console.note(f"clips without words, or over Whisper's {WHISPER_SECONDS} s, are left out: {left_out}.")
    if not clips:
        raise UserError("There is no held-out clip with a transcript. Give some with --dset PATH.")
    return clips


def _speak(model: Voice, clips: Sequence[Clip], seed: int) -> list[np.ndarray]:
    """Each clip's text, in its speaker's voice where the model has that voice."""
    indices_by_speaker: dict[str | None, list[int]] = defaultdict(list)
    for index, clip in enumerate(clips):
        speaker = clip.speaker if clip.speaker in model.speakers else None
        indices_by_speaker[speaker].append(index)

    speech: dict[int, np.ndarray] = {}
    for number, (speaker, indices) in enumerate(indices_by_speaker.items()):
        texts = [clips[index].text for index in indices]
        sounds = model.generate(texts, speaker=speaker, seed=seed + number)
        speech.update(zip(indices, sounds, strict=True))
    return [speech[index] for index in range(len(clips))]
