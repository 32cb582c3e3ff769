"""A Whisper model with its languages and its limits, for labelling and for evaluation."""

import os
import re
import zlib
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from babel import Locale, localedata
from babel.core import get_global
from torch import Tensor

from audiotrain.corpus.fields import clean
from audiotrain.utils import console
from audiotrain.utils.devices import is_out_of_memory, without_cudnn_attention
from audiotrain.utils.errors import UserError, suggest
from audiotrain.utils.pretrained import explaining_failure, load_pretrained, transformers_quieted
from audiotrain.utils.randomness import random_state_kept

RATE = 16000
ADVICE = "Give --asr a Whisper by hub name or folder, such as openai/whisper-base."
BATCH_SIZE = {"cpu": 8, "cuda": 32}
MULTILINGUAL_VOCABULARY = 51865  # The models for English alone have one token fewer.
# The code that serves for a language which a model has no token for.
BROADER_LANGUAGES = {"nb": "no", "yue": "zh"}

WINDOW_SECONDS = 30
MAX_TOKENS = 440  # The decoder has 448 positions, and its prompt takes some.
SPARE_TOKENS = 10
FAST_SPEECH = 20  # Characters a second.
MIN_TOKENS_PER_SECOND = 10
PAUSE_SECONDS = 0.2
LOOP_COMPRESSION = 2.4  # Whisper's own mark of a transcript that repeats itself.

Result = TypeVar("Result")


class Whisper:
    """It loads when it is first used."""

    def __init__(self, name: str, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        self.name = name
        self.device = device
        self.dtype = dtype
        self.batch_size = BATCH_SIZE.get(device.type, BATCH_SIZE["cpu"])

    @cached_property
    def model(self) -> Any:
        from transformers import WhisperForConditionalGeneration

        with random_state_kept(self.device):
            model = load_pretrained(WhisperForConditionalGeneration, self.name, advice=ADVICE)
        self._complete_generation_config(model)
        return model.to(self.device, self.dtype)

    @cached_property
    def processor(self) -> Any:
        from transformers import WhisperProcessor

        name = os.path.expanduser(self.name)
        with transformers_quieted(), explaining_failure(name, ADVICE):
            return WhisperProcessor.from_pretrained(name)

    @cached_property
    def languages(self) -> dict[str, int]:
        """The token of each code. A model for English alone has none."""
        config = self.model.generation_config
        if not config.is_multilingual:
            return {}
        return {token.strip("<|>"): number for token, number in config.lang_to_id.items()}

    def code_of(self, language: str) -> str:
        """The model's code for a language given as `cs`, `ces`, `pt-BR` or `Czech`."""
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        known = {standard_code(code): code for code in self.languages or ["en"]}
        code = standard_code(TO_LANGUAGE_CODE.get(language.lower(), language))
        if code not in known:
            code = BROADER_LANGUAGES.get(code, code)
        if code not in known:
            hint = suggest(code, [*known, *TO_LANGUAGE_CODE] if self.languages else [])
            fix = "Give a code such as en or cs." if self.languages else f"It knows only English. {ADVICE}"
            raise UserError(f"{self.name} does not know the language {language}.{hint} {fix}")
        return known[code]

    def tokens_per_second(self, code: str) -> float:
        """What fast speech takes in a language. A letter is a fifth of a token in English, and three in Georgian."""
        locale = standard_code(code)
        if not localedata.exists(locale):
            return MIN_TOKENS_PER_SECOND
        sample = " ".join(Locale(locale).territories.values()) or locale
        tokens = self.processor.tokenizer.encode(sample, add_special_tokens=False, verbose=False)
        return max(FAST_SPEECH * len(tokens) / len(sample), MIN_TOKENS_PER_SECOND)

    def parts_of(self, sounds: Sequence[np.ndarray], code: str) -> list[list[np.ndarray]]:
        """Each sound, in parts that fit Whisper's window and whose words fit its decoder."""
        longest = min(WINDOW_SECONDS, (MAX_TOKENS - SPARE_TOKENS) / self.tokens_per_second(code))
        return [split_at_pauses(sound, longest) for sound in sounds]

    def features_of(self, sounds: Sequence[np.ndarray]) -> torch.Tensor:
        features = self.processor(list(sounds), sampling_rate=RATE, return_tensors="pt").input_features
        return features.to(self.device, self.dtype)

    def in_batches(
        self, work: Callable[[Sequence[np.ndarray]], list[Result]], sounds: Sequence[np.ndarray]
    ) -> list[Result]:
        """What `work` gives for each sound. When memory runs out, the batch is halved and tried again."""
        results: list[Result] = []
        while batch := sounds[len(results) : len(results) + self.batch_size]:
            try:
                results += work(batch)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if len(batch) == 1:
                    raise UserError(
                        f"{self.name} does not fit in the memory of {self.device}. Give a smaller --asr, such as "
                        "openai/whisper-base, or another --device."
                    ) from error
                self.batch_size = len(batch) // 2
                console.info(f"{self.device} ran out of memory, so the batch size is lowered to {self.batch_size}.")
        return results

    def _complete_generation_config(self, model: Any) -> None:
        """A fine-tuned model often has no generation config, or an outdated one. Its tokenizer has the same facts."""
        from transformers.models.whisper.tokenization_whisper import LANGUAGES

        tokens = self.processor.tokenizer.get_vocab()
        if "<|notimestamps|>" not in tokens or len(tokens) < model.config.eos_token_id:
            raise UserError(
                f"{self.name} has no tokenizer. Copy tokenizer.json and tokenizer_config.json into it, from the "
                "Whisper that it was fine-tuned from."
            )
        facts = {
            "is_multilingual": model.config.vocab_size >= MULTILINGUAL_VOCABULARY,
            "lang_to_id": {token: tokens[token] for code in LANGUAGES if (token := f"<|{code}|>") in tokens},
            "task_to_id": {task: tokens[f"<|{task}|>"] for task in ("transcribe", "translate")},
            "no_timestamps_token_id": tokens["<|notimestamps|>"],
        }
        for name, value in facts.items():
            if getattr(model.generation_config, name, None) is None:
                setattr(model.generation_config, name, value)
        model.generation_config.eos_token_id = tokens["<|endoftext|>"]  # Some configs give a list.


def standard_code(language: str) -> str:
    """CLDR's code for a language, without any region or script: `deu` gives `de`, and `cmn-Hans` gives `zh`."""
    code = re.split("[-_]", language.lower())[0]
    return str(get_global("language_aliases").get(code, code)).partition("_")[0]


def repeats_itself(text: str) -> bool:
    """Whether a transcript loops. Each character counts as one byte, since UTF-8 alone makes Tamil compress well."""
    alphabet = {character: number % 256 for number, character in enumerate(dict.fromkeys(text))}
    encoded = bytes(alphabet[character] for character in text)
    return len(encoded) > LOOP_COMPRESSION * len(zlib.compress(encoded))


def split_at_pauses(samples: np.ndarray, longest_seconds: float = WINDOW_SECONDS) -> list[np.ndarray]:
    """Parts that are no longer than that. Each cut is at the quietest moment that leaves neither side short."""
    longest = round(longest_seconds * RATE)
    shortest = longest // 3
    pause = round(PAUSE_SECONDS * RATE)
    parts = []
    while len(samples) > longest:
        stretch = samples[shortest : min(longest, len(samples) - shortest)]
        energy_so_far = np.cumsum(np.square(stretch, dtype=np.float64))
        quietest = int(np.argmin(energy_so_far[pause:] - energy_so_far[:-pause]))
        cut = shortest + quietest + pause // 2
        parts.append(samples[:cut])
        samples = samples[cut:]
    return [*parts, samples]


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


class LabellingASR(Whisper):
    """It decodes greedily, each clip by itself, so that one mistake cannot spread."""

    def __init__(self, name: str, device: torch.device) -> None:
        super().__init__(name, device, fastest_dtype(device))

    def languages_of(self, sounds: Sequence[np.ndarray]) -> list[dict[str, float]]:
        """For each sound, the probabilities of the likeliest languages."""
        return self.in_batches(self._detect_languages, sounds)

    def transcribe(self, sounds: Sequence[np.ndarray], code: str) -> list[Transcript]:
        parts = self.parts_of(sounds, code)
        transcripts = iter(self.in_batches(partial(self._decode, code=code), list(chain.from_iterable(parts))))
        return [_join_transcripts(list(islice(transcripts, len(its_parts)))) for its_parts in parts]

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


def _join_transcripts(parts: list[Transcript]) -> Transcript:
    """A sound with a part that is at fault would lack some of its words."""
    faulty = next((part for part in parts if part.fault), None)
    confidence = round(float(np.mean([part.confidence for part in parts])), 3)
    return faulty or Transcript(" ".join(part.text for part in parts), confidence, "", parts[0].languages)


def fastest_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        return torch.float16
    has_matrix_units = getattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    return torch.bfloat16 if device.type == "cpu" and has_matrix_units() else torch.float32
