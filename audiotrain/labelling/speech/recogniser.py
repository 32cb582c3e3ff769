"""Whisper as a labeller: each clip's words, how sure it is of them, and whether it heard speech at all."""

import os
import re
import zlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from audiotrain.corpus.fields import clean
from audiotrain.devices import without_cudnn_attention
from audiotrain.errors import UserError, suggest
from audiotrain.labelling.speech.activity import RATE
from audiotrain.pretrained import load_pretrained, transformers_quieted
from audiotrain.randomness import random_state_kept

ADVICE = "Give --asr a Whisper by hub name or folder, such as openai/whisper-base."
# Nobody says more than this, in the scripts that take most tokens. Whisper can repeat itself without end.
TOKENS_PER_SECOND = 25
SPARE_TOKENS = 10
# Whisper's own marks of a failure.
LOOP_COMPRESSION = 2.4
NO_SPEECH = 0.6
LOW_CONFIDENCE = 0.37
TOKENS_BETWEEN_LOOP_CHECKS = 16
SOUND_CAPTION = re.compile(r"\[[^\]]*\]|\([^)]*\)|\*[^*]*\*|[♪♫]")  # As subtitles write music and noises.

LOOP = "the recogniser looped"
NOT_SPEECH = "music or noise"


class Transcript(NamedTuple):
    text: str
    confidence: float  # The geometric mean of its tokens' probabilities.
    fault: str = ""


class Recogniser:
    """It decodes greedily, each clip by itself, so that one mistake cannot spread. It loads when it is first used."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.name = name
        self.device = device

    @cached_property
    def _model(self) -> Any:
        from transformers import WhisperForConditionalGeneration

        with random_state_kept(self.device):
            model = load_pretrained(WhisperForConditionalGeneration, self.name, advice=ADVICE)
        return model.to(self.device, fastest_dtype(self.device))

    @cached_property
    def _processor(self) -> Any:
        from transformers import WhisperProcessor

        with transformers_quieted():
            return WhisperProcessor.from_pretrained(os.path.expanduser(self.name))

    @cached_property
    def _languages(self) -> dict[str, int]:
        """The token of each code. A model for English alone has none."""
        config = self._model.generation_config
        if not getattr(config, "is_multilingual", False):
            return {}
        return {token.strip("<|>"): number for token, number in config.lang_to_id.items()}

    def code_of(self, language: str) -> str:
        """The model's code for a language given as `cs`, `pt-BR` or `Czech`."""
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        code = TO_LANGUAGE_CODE.get(language.lower()) or re.split("[-_]", language)[0].lower()
        known = self._languages or ["en"]
        if code not in known:
            hint = suggest(code, [*known, *TO_LANGUAGE_CODE])
            raise UserError(f"{self.name} does not know the language {language}.{hint} Give a code such as en or cs.")
        return code

    @torch.no_grad()
    def language_of(self, sounds: Sequence[np.ndarray]) -> tuple[str, float]:
        """The likeliest language of the sounds together, and its mean probability."""
        if not self._languages:
            return "en", 1.0
        start = torch.full((len(sounds), 1), self._model.generation_config.decoder_start_token_id, device=self.device)
        logits = self._model(encoder_outputs=self._encoded(sounds), decoder_input_ids=start).logits[:, 0].float()
        probabilities = logits[:, list(self._languages.values())].softmax(1).mean(0)
        return list(self._languages)[int(probabilities.argmax())], float(probabilities.max())

    @torch.no_grad()
    @without_cudnn_attention()
    def transcribe(self, sounds: Sequence[np.ndarray], code: str) -> list[Transcript]:
        config = self._model.generation_config
        encoded = self._encoded(sounds)
        prompt = torch.tensor([self._prompt(code)] * len(sounds), device=self.device)
        output = self._model(encoder_outputs=encoded, decoder_input_ids=prompt, use_cache=True)
        no_speech_token = config.no_timestamps_token_id - 1
        no_speech = output.logits[:, 0].float().softmax(1)[:, no_speech_token].tolist()

        tokens: list[list[int]] = [[] for _ in sounds]
        log_probabilities: list[list[float]] = [[] for _ in sounds]
        limits = [SPARE_TOKENS + TOKENS_PER_SECOND * len(sound) / RATE for sound in sounds]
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
                output = self._model(encoder_outputs=encoded, decoder_input_ids=best.indices[:, None], **cache)

        return [
            _judged(self._text(tokens[row]), log_probabilities[row], no_speech[row], row in looped)
            for row in range(len(sounds))
        ]

    def _encoded(self, sounds: Sequence[np.ndarray]) -> Any:
        levelled = [sound / (2 * np.abs(sound).max() + 1e-9) for sound in sounds]
        features = self._processor(levelled, sampling_rate=RATE, return_tensors="pt").input_features
        return self._model.model.encoder(features.to(self.device, self._model.dtype))

    def _prompt(self, code: str) -> list[int]:
        config = self._model.generation_config
        task = [self._languages[code], config.task_to_id["transcribe"]] if self._languages else []
        return [config.decoder_start_token_id, *task, config.no_timestamps_token_id]

    def _allowed(self, logits: Tensor) -> Tensor:
        """Words, and the end. The tokens after that one are marks and times."""
        config = self._model.generation_config
        logits[:, config.suppress_tokens or []] = -torch.inf
        return logits[:, : config.eos_token_id + 1]

    def _text(self, tokens: list[int]) -> str:
        return self._processor.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _is_looping(self, tokens: list[int]) -> bool:
        return len(tokens) % TOKENS_BETWEEN_LOOP_CHECKS == 0 and _repeats_itself(self._text(tokens))


def _judged(text: str, log_probabilities: list[float], no_speech: float, looped: bool) -> Transcript:
    confidence = round(float(np.exp(np.mean(log_probabilities))), 3)
    if looped or _repeats_itself(text):
        return Transcript("", confidence, LOOP)
    words = clean(SOUND_CAPTION.sub(" ", text)).lstrip("-–—>. ")
    if not any(map(str.isalnum, words)) or (no_speech > NO_SPEECH and confidence < LOW_CONFIDENCE):
        return Transcript("", confidence, NOT_SPEECH)
    return Transcript(words, confidence)


def _repeats_itself(text: str) -> bool:
    encoded = text.encode()
    return len(encoded) > LOOP_COMPRESSION * len(zlib.compress(encoded))


def fastest_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        return torch.float16
    has_matrix_units = getattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    return torch.bfloat16 if device.type == "cpu" and has_matrix_units() else torch.float32
