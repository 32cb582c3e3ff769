"""Whisper as a labeller: each clip's words, how sure it is of them, and whether it heard speech at all."""

import re
from collections.abc import Sequence
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from audiotrain.corpus.fields import clean
from audiotrain.labelling.speech.whisper import MAX_TOKENS, RATE, SPARE_TOKENS, Whisper, repeats_itself
from audiotrain.utils.devices import without_cudnn_attention

LOOP_PACE = 2.5  # Times the tokens of fast speech. Whisper can repeat itself without end.
# Whisper's own marks of a failure.
NO_SPEECH = 0.6
LOW_CONFIDENCE = 0.37
TOKENS_BETWEEN_LOOP_CHECKS = 16
LANGUAGES_KEPT = 8
SOUND_CAPTION = re.compile(r"\[[^\]]*\]|\([^)]*\)|\*[^*]*\*|[♪♫]")  # As subtitles write music and noises.

LOOP = "the recogniser looped"
NOT_SPEECH = "music or noise"


class Transcript(NamedTuple):
    text: str
    confidence: float  # The geometric mean of its tokens' probabilities.
    fault: str
    languages: dict[str, float]  # The probabilities of the likeliest, whichever language the text was written in.


class Recogniser(Whisper):
    """It decodes greedily, each clip by itself, so that one mistake cannot spread."""

    def __init__(self, name: str, device: torch.device) -> None:
        super().__init__(name, device, fastest_dtype(device))

    def languages_of(self, sounds: Sequence[np.ndarray]) -> list[dict[str, float]]:
        """For each sound, the probabilities of the likeliest languages."""
        return self.in_batches(self._detect_languages, sounds)

    def transcribe(self, sounds: Sequence[np.ndarray], code: str) -> list[Transcript]:
        parts = self.parts_of(sounds, code)
        transcripts = iter(self.in_batches(partial(self._decode, code=code), list(chain.from_iterable(parts))))
        return [_joined(list(islice(transcripts, len(its_parts)))) for its_parts in parts]

    @torch.no_grad()
    def _detect_languages(self, sounds: Sequence[np.ndarray]) -> list[dict[str, float]]:
        start = torch.full((len(sounds), 1), self.model.generation_config.decoder_start_token_id, device=self.device)
        logits = self.model(encoder_outputs=self._encoded(sounds), decoder_input_ids=start).logits
        return list(map(self._likeliest_languages, logits[:, 0].float()))

    def _likeliest_languages(self, first_logits: Tensor) -> dict[str, float]:
        if not self.languages:
            return {"en": 1.0}
        probabilities = first_logits[list(self.languages.values())].softmax(0).tolist()
        ranked = sorted(zip(probabilities, self.languages, strict=True), reverse=True)
        return {code: round(probability, 4) for probability, code in ranked[:LANGUAGES_KEPT]}

    @torch.no_grad()
    @without_cudnn_attention()
    def _decode(self, sounds: Sequence[np.ndarray], code: str) -> list[Transcript]:
        config = self.model.generation_config
        encoded = self._encoded(sounds)
        prompt = torch.tensor([self._prompt(code)] * len(sounds), device=self.device)
        output = self.model(encoder_outputs=encoded, decoder_input_ids=prompt, use_cache=True)
        no_speech_token = config.no_timestamps_token_id - 1
        no_speech = output.logits[:, 0].float().softmax(1)[:, no_speech_token].tolist()
        languages = list(map(self._likeliest_languages, output.logits[:, 0].float()))

        tokens: list[list[int]] = [[] for _ in sounds]
        log_probabilities: list[list[float]] = [[] for _ in sounds]
        loop_pace = LOOP_PACE * self.tokens_per_second(code)
        limits = [min(SPARE_TOKENS + loop_pace * len(sound) / RATE, MAX_TOKENS) for sound in sounds]
        unfinished = set(range(len(sounds)))
        looped = set()
        cache_name = "cache" if "cache" in output else "past_key_values"  # By the version of transformers.
        while unfinished:
            best = self._allowed(output.logits[:, -1].float()).log_softmax(1).max(1)
            for row in sorted(unfinished):
                tokens[row].append(int(best.indices[row]))
                log_probabilities[row].append(float(best.values[row]))
                if tokens[row][-1] == config.eos_token_id:
                    unfinished.remove(row)
                elif len(tokens[row]) > limits[row] or self._is_looping(tokens[row]):
                    unfinished.remove(row)
                    looped.add(row)
            if unfinished:
                cache = {cache_name: output[cache_name]}
                output = self.model(encoder_outputs=encoded, decoder_input_ids=best.indices[:, None], **cache)

        return [
            _judged(self._text(tokens[row]), log_probabilities[row], no_speech[row], row in looped, languages[row])
            for row in range(len(sounds))
        ]

    def _encoded(self, sounds: Sequence[np.ndarray]) -> Any:
        levelled = [sound / (2 * np.abs(sound).max() + 1e-9) for sound in sounds]
        return self.model.model.encoder(self.features_of(levelled))

    def _prompt(self, code: str) -> list[int]:
        config = self.model.generation_config
        task = [self.languages[code], config.task_to_id["transcribe"]] if self.languages else []
        return [config.decoder_start_token_id, *task, config.no_timestamps_token_id]

    def _allowed(self, logits: Tensor) -> Tensor:
        """Words, and the end. The tokens after that one are marks and times."""
        config = self.model.generation_config
        logits[:, config.suppress_tokens or []] = -torch.inf
        return logits[:, : config.eos_token_id + 1]

    def _text(self, tokens: list[int]) -> str:
        return self.processor.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _is_looping(self, tokens: list[int]) -> bool:
        return len(tokens) % TOKENS_BETWEEN_LOOP_CHECKS == 0 and repeats_itself(self._text(tokens))


def _judged(
    text: str, log_probabilities: list[float], no_speech: float, looped: bool, languages: dict[str, float]
) -> Transcript:
    confidence = round(float(np.exp(np.mean(log_probabilities))), 3)
    if looped or repeats_itself(text):
        return Transcript("", confidence, LOOP, languages)
    words = clean(SOUND_CAPTION.sub(" ", text)).lstrip("-–—>. ")
    if not any(map(str.isalnum, words)) or (no_speech > NO_SPEECH and confidence < LOW_CONFIDENCE):
        return Transcript("", confidence, NOT_SPEECH, languages)
    return Transcript(words, confidence, "", languages)


def _joined(parts: list[Transcript]) -> Transcript:
    """A sound with a part that is at fault would lack some of its words."""
    faulty = next((part for part in parts if part.fault), None)
    confidence = round(float(np.mean([part.confidence for part in parts])), 3)
    return faulty or Transcript(" ".join(part.text for part in parts), confidence, "", parts[0].languages)


def fastest_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        return torch.float16
    has_matrix_units = getattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    return torch.bfloat16 if device.type == "cpu" and has_matrix_units() else torch.float32
