"""Word and character error rates by Whisper, for real audio, its codec round trip and the model."""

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
from audiotrain.pretrained import load_pretrained
from audiotrain.text.spelling import spell_out

WHISPER_RATE = 16000
WHISPER_SECONDS = 30
AT_ONCE = 8
FALLBACK = {"temperature": (0.0, 0.2, 0.4, 0.6, 0.8, 1.0), "compression_ratio_threshold": 1.35}


class Listener:
    """Whisper, in a fixed language and with no hint of what was meant.

    It decodes greedily. As in its own recipe, a transcript that loops is decoded again at a higher temperature.
    """

    def __init__(self, name: str, language: str, device: torch.device) -> None:
        from transformers import WhisperForConditionalGeneration, WhisperProcessor

        advice = "Give --asr a Whisper by hub name or folder."
        self.model = load_pretrained(WhisperForConditionalGeneration, name, advice=advice).to(device)
        self.name, self.processor = name, WhisperProcessor.from_pretrained(name)
        code, self.options = language.replace("_", "-").partition("-")[0].lower(), {}
        if getattr(self.model.generation_config, "is_multilingual", False):
            if f"<|{code}|>" not in self.model.generation_config.lang_to_id:
                raise UserError(f"{name} does not know the model's language, {language}, so it cannot judge it.")
            self.options = {"language": code, "task": "transcribe"}

    @torch.no_grad()
    def __call__(self, sounds: Sequence[np.ndarray], rate: int, title: str = "Listening") -> list[str]:
        heard: list[str] = []
        with console.progress(title, len(sounds)) as advance:
            for start in range(0, len(sounds), AT_ONCE):
                some = [soxr.resample(sound, rate, WHISPER_RATE) for sound in sounds[start : start + AT_ONCE]]
                features = self.processor(some, sampling_rate=WHISPER_RATE, return_tensors="pt").input_features
                # Nobody says more than this, but Whisper can repeat itself without end.
                most = min(10 + round(10 * max(map(len, some)) / WHISPER_RATE), 400)
                with torch.random.fork_rng([self.model.device] if self.model.device.type == "cuda" else []):
                    torch.manual_seed(0)
                    ids = self.model.generate(
                        features.to(self.model.device), max_new_tokens=most, **self.options, **FALLBACK
                    )
                heard += [text.strip() for text in self.processor.batch_decode(ids, skip_special_tokens=True)]
                advance(len(some))
        return heard


def comparable(text: str, language: str, digit_by_digit: bool = False) -> str:
    """Spelled out, in lower case and without punctuation."""
    spelled = spell_out(text, language, digit_by_digit).replace("'", "")
    return " ".join("".join(c if unicodedata.category(c)[0] in "LMN" else " " for c in spelled).split())


def error_rates(meant: Sequence[str], heard: Sequence[str], language: str) -> dict[str, float]:
    """Errors over all words, and over all characters.

    Whisper writes "1234" for both "one two three four" and the number, so the nearer of the two readings counts.
    """
    references, guesses = [comparable(text, language) for text in meant], []
    for reference, text in zip(references, heard, strict=True):
        digits = comparable("".join(" " if c in ".,-:" else c for c in text), language, digit_by_digit=True)
        readings = [comparable(text, language), digits]
        guesses.append(readings[int(np.argmin([jiwer.wer(reference, reading) for reading in readings]))])
    return {"wer": float(jiwer.wer(references, guesses)), "cer": float(jiwer.cer(references, guesses))}


def evaluate(model: Voice, held_out: Sequence[Clip], listener: Listener, most: int, seed: int) -> dict[str, Any]:
    """The three rows, and what was heard in each clip. The model says each text once, with its own defaults."""
    clips = [clip for clip in held_out if clip.duration <= WHISPER_SECONDS and any(map(str.isalnum, clip.text))]
    if unfit := len(held_out) - len(clips):
        console.note(f"clips without words, or over Whisper's {WHISPER_SECONDS} s, are left out: {unfit}.")
    if not clips:
        raise UserError("There is no held-out clip with a transcript. Give some with --dset PATH.")
    clips = evenly(clips, most)
    rate = model.sample_rate
    real = [audio.read(clip.path, rate, clip.start, round(clip.duration * rate)) for clip in clips]
    round_trip = [model.to_audio(model.to_tokens(sound)) for sound in real]
    by_speaker: dict[str | None, list[int]] = defaultdict(list)
    for row, clip in enumerate(clips):
        by_speaker[clip.speaker if clip.speaker in model.speakers else None].append(row)
    made: dict[int, np.ndarray] = {}
    for number, (speaker, rows) in enumerate(by_speaker.items()):
        spoken = model.generate([clips[row].text for row in rows], speaker=speaker, seed=seed + number)
        made.update(zip(rows, spoken, strict=True))
    sounds = {"real": real, "codec": round_trip, "model": [made[row] for row in range(len(clips))]}
    heard = {name: listener(some, rate, f"Listening ({name})") for name, some in sounds.items()}
    meant = [clip.text for clip in clips]
    return {
        "asr": listener.name,
        "clips": len(clips),
        **{name: error_rates(meant, texts, model.speaking.language) for name, texts in heard.items()},
        "transcripts": [
            {"path": clip.path, "speaker": clip.speaker, "text": clip.text} | {name: heard[name][row] for name in heard}
            for row, clip in enumerate(clips)
        ],
    }
