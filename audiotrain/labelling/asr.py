"""Speech recognition with Whisper: what labelling and evaluation share, and the decoder that labelling uses."""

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
from audiotrain.utils.devices import is_out_of_memory, preserve_random_state, without_cudnn_attention
from audiotrain.utils.errors import UserError, suggest
from audiotrain.utils.hub import explaining_failure, load_pretrained, transformers_quieted

RATE = 16000
ADVICE = "Give --asr a Whisper by hub name or folder, such as openai/whisper-base."
MULTILINGUAL_VOCABULARY = 51865  # The models for English alone have one token fewer.
# The fallback for a language that a model has no token for.
BROADER_LANGUAGES = {"nb": "no", "yue": "zh"}

WINDOW_SECONDS = 30
MAX_TOKENS = 440  # The decoder has 448 positions, some of which the prompt takes.
SPARE_TOKENS = 10
FAST_SPEECH = 20  # Characters a second.
MIN_TOKENS_PER_SECOND = 10
PAUSE_SECONDS = 0.2
LOOP_COMPRESSION = 2.4  # Whisper's own threshold: a transcript that compresses more than this is a loop.

Result = TypeVar("Result")


class Whisper:
    """A Whisper model with its languages and length limits. The weights load on first use.

    Audio is always a list of 1-D clips at RATE.
    """

    def __init__(self, name: str, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        self.name = name
        self.device = device
        self.dtype = dtype
        self.batch_size = 32 if device.type == "cuda" else 8

    @cached_property
    def model(self) -> Any:
        from transformers import WhisperForConditionalGeneration
        from transformers.models.whisper.tokenization_whisper import LANGUAGES

        with preserve_random_state(self.device):
            model = load_pretrained(WhisperForConditionalGeneration, self.name, advice=ADVICE)

        # Fill in from the tokenizer what a fine-tuned model's missing or outdated generation config lacks.
        tokens = self.processor.tokenizer.get_vocab()
        if "<|notimestamps|>" not in tokens or len(tokens) < model.config.eos_token_id:
            raise UserError(
                f"{self.name} has no tokenizer. Copy tokenizer.json and tokenizer_config.json into it, from the "
                "Whisper that it was fine-tuned from."
            )
        defaults = {
            "is_multilingual": model.config.vocab_size >= MULTILINGUAL_VOCABULARY,
            "lang_to_id": {token: tokens[token] for code in LANGUAGES if (token := f"<|{code}|>") in tokens},
            "task_to_id": {task: tokens[f"<|{task}|>"] for task in ("transcribe", "translate")},
            "no_timestamps_token_id": tokens["<|notimestamps|>"],
        }
        for name, value in defaults.items():
            if getattr(model.generation_config, name, None) is None:
                setattr(model.generation_config, name, value)
        model.generation_config.eos_token_id = tokens["<|endoftext|>"]  # Some configs give a list.
        return model.to(self.device, self.dtype)

    @cached_property
    def processor(self) -> Any:
        from transformers import WhisperProcessor

        name = os.path.expanduser(self.name)
        with transformers_quieted(), explaining_failure(name, ADVICE):
            return WhisperProcessor.from_pretrained(name)

    @cached_property
    def languages(self) -> dict[str, int]:
        """The token id of each language code. Empty for an English-only model."""
        config = self.model.generation_config
        ids = config.lang_to_id if config.is_multilingual else {}
        return {token.strip("<|>"): number for token, number in ids.items()}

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
        """The token rate of fast speech. A letter takes a fifth of a token in English, and three in Georgian."""
        locale = standard_code(code)
        if not localedata.exists(locale):
            return MIN_TOKENS_PER_SECOND
        sample = " ".join(Locale(locale).territories.values()) or locale
        tokens = self.processor.tokenizer.encode(sample, add_special_tokens=False, verbose=False)
        return max(FAST_SPEECH * len(tokens) / len(sample), MIN_TOKENS_PER_SECOND)

    def split_to_fit(self, clips: Sequence[np.ndarray], code: str) -> list[list[np.ndarray]]:
        """Split each clip into chunks that fit Whisper's 30 s window, and whose text fits its decoder."""
        longest = min(WINDOW_SECONDS, (MAX_TOKENS - SPARE_TOKENS) / self.tokens_per_second(code))
        return [split_at_pauses(clip, longest) for clip in clips]

    def features_of(self, clips: Sequence[np.ndarray]) -> torch.Tensor:
        features = self.processor(list(clips), sampling_rate=RATE, return_tensors="pt").input_features
        return features.to(self.device, self.dtype)

    def in_batches(
        self, function: Callable[[Sequence[np.ndarray]], list[Result]], clips: Sequence[np.ndarray]
    ) -> list[Result]:
        """Apply `function` to batches of clips, and halve the batch size whenever memory runs out."""
        results: list[Result] = []
        while batch := clips[len(results) : len(results) + self.batch_size]:
            try:
                results += function(batch)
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

    def map_chunks(
        self, function: Callable[[Sequence[np.ndarray]], list[Result]], chunks: list[list[np.ndarray]]
    ) -> list[list[Result]]:
        """Like `in_batches` for the output of `split_to_fit`. The results are grouped by clip in the same way."""
        results = iter(self.in_batches(function, list(chain.from_iterable(chunks))))
        return [list(islice(results, len(of_clip))) for of_clip in chunks]


def standard_code(language: str) -> str:
    """CLDR's code for a language, without any region or script: `deu` gives `de`, and `cmn-Hans` gives `zh`."""
    code = re.split("[-_]", language.lower())[0]
    return str(get_global("language_aliases").get(code, code)).partition("_")[0]


def repeats_itself(text: str) -> bool:
    """Whether a transcript loops. Each character is mapped to one byte, or UTF-8 Tamil would compress too well."""
    alphabet = {character: number % 256 for number, character in enumerate(dict.fromkeys(text))}
    encoded = bytes(alphabet[character] for character in text)
    return len(encoded) > LOOP_COMPRESSION * len(zlib.compress(encoded))


def split_at_pauses(samples: np.ndarray, longest_seconds: float = WINDOW_SECONDS) -> list[np.ndarray]:
    """Split into chunks of at most `longest_seconds`, at the quietest moments that leave no chunk short."""
    longest = round(longest_seconds * RATE)
    shortest = longest // 3
    pause = round(PAUSE_SECONDS * RATE)
    chunks = []
    while len(samples) > longest:
        candidates = samples[shortest : min(longest, len(samples) - shortest)]
        energy_so_far = np.cumsum(np.square(candidates, dtype=np.float64))
        quietest = int(np.argmin(energy_so_far[pause:] - energy_so_far[:-pause]))
        cut = shortest + quietest + pause // 2
        chunks.append(samples[:cut])
        samples = samples[cut:]
    return [*chunks, samples]


LOOP_RATE_FACTOR = 2.5  # Whisper can loop forever, so decoding stops at this multiple of fast speech's token rate.
# Whisper's own thresholds for audio without speech.
NO_SPEECH = 0.6
LOW_CONFIDENCE = 0.37
TOKENS_BETWEEN_LOOP_CHECKS = 16
LANGUAGES_KEPT = 8
SOUND_CAPTION = re.compile(r"\[[^\]]*\]|\([^)]*\)|\*[^*]*\*|[♪♫]")  # Subtitle notation for music and noises.

LOOP = "the recogniser looped"
NOT_SPEECH = "music or noise"


class Transcript(NamedTuple):
    """The cache holds these as lists."""

    text: str
    confidence: float  # The geometric mean of its tokens' probabilities.
    fault: str  # LOOP, NOT_SPEECH or "".
    languages: dict[str, float]  # Whisper's language identification, whichever language it was told to write.


class LabellingASR(Whisper):
    """Decodes greedily, and each clip without context, so that one mistake cannot spread."""

    def __init__(self, name: str, device: torch.device) -> None:
        super().__init__(name, device, fastest_dtype(device))

    def transcribe(self, clips: Sequence[np.ndarray], code: str) -> list[Transcript]:
        transcripts = []
        for chunks in self.map_chunks(partial(self._decode, code=code), self.split_to_fit(clips, code)):
            # One faulty chunk makes the whole clip faulty, since its transcript would lack some words.
            faulty = next((chunk for chunk in chunks if chunk.fault), None)
            confidence = round(float(np.mean([chunk.confidence for chunk in chunks])), 3)
            text = " ".join(chunk.text for chunk in chunks)
            transcripts.append(faulty or Transcript(text, confidence, "", chunks[0].languages))
        return transcripts

    @torch.no_grad()
    def detect_languages(self, clips: Sequence[np.ndarray]) -> list[dict[str, float]]:
        """For each clip of one batch, the probabilities of the likeliest languages."""
        start = torch.full((len(clips), 1), self.model.generation_config.decoder_start_token_id, device=self.device)
        logits = self.model(encoder_outputs=self._encode(clips), decoder_input_ids=start).logits
        return list(map(self._language_probabilities, logits[:, 0].float()))

    def _language_probabilities(self, first_logits: Tensor) -> dict[str, float]:
        if not self.languages:
            return {"en": 1.0}
        probabilities = first_logits[list(self.languages.values())].softmax(0).tolist()
        ranked = sorted(zip(probabilities, self.languages, strict=True), reverse=True)
        return {code: round(probability, 4) for probability, code in ranked[:LANGUAGES_KEPT]}

    @torch.no_grad()
    @without_cudnn_attention()
    def _decode(self, clips: Sequence[np.ndarray], code: str) -> list[Transcript]:
        config = self.model.generation_config
        encoded = self._encode(clips)
        task = [self.languages[code], config.task_to_id["transcribe"]] if self.languages else []
        prompt_ids = [config.decoder_start_token_id, *task, config.no_timestamps_token_id]
        prompt = torch.tensor([prompt_ids] * len(clips), device=self.device)
        output = self.model(encoder_outputs=encoded, decoder_input_ids=prompt, use_cache=True)
        no_speech_token = config.no_timestamps_token_id - 1
        no_speech = output.logits[:, 0].float().softmax(1)[:, no_speech_token].tolist()
        languages = list(map(self._language_probabilities, output.logits[:, 0].float()))

        tokens: list[list[int]] = [[] for _ in clips]
        log_probabilities: list[list[float]] = [[] for _ in clips]
        loop_rate = LOOP_RATE_FACTOR * self.tokens_per_second(code)
        limits = [min(SPARE_TOKENS + loop_rate * len(clip) / RATE, MAX_TOKENS) for clip in clips]
        unfinished = set(range(len(clips)))
        looped = set()
        cache_name = "cache" if "cache" in output else "past_key_values"  # Depends on the transformers version.
        while unfinished:
            logits = output.logits[:, -1].float()
            logits[:, config.suppress_tokens or []] = -torch.inf
            best = logits[:, : config.eos_token_id + 1].log_softmax(1).max(1)  # Later ids are special or timestamps.
            for row in sorted(unfinished):
                tokens[row].append(int(best.indices[row]))
                log_probabilities[row].append(float(best.values[row]))
                check_for_loop = len(tokens[row]) % TOKENS_BETWEEN_LOOP_CHECKS == 0
                if tokens[row][-1] == config.eos_token_id:
                    unfinished.remove(row)
                elif len(tokens[row]) > limits[row] or (check_for_loop and repeats_itself(self._text(tokens[row]))):
                    unfinished.remove(row)
                    looped.add(row)
            if unfinished:
                cache = {cache_name: output[cache_name]}
                output = self.model(encoder_outputs=encoded, decoder_input_ids=best.indices[:, None], **cache)

        transcripts = []
        for row, text in enumerate(map(self._text, tokens)):
            confidence = round(float(np.exp(np.mean(log_probabilities[row]))), 3)
            words = clean(SOUND_CAPTION.sub(" ", text)).lstrip("-–—>. ")
            is_silent = no_speech[row] > NO_SPEECH and confidence < LOW_CONFIDENCE
            fault = NOT_SPEECH if is_silent or not any(map(str.isalnum, words)) else ""
            fault = LOOP if row in looped or repeats_itself(text) else fault
            transcripts.append(Transcript("" if fault else words, confidence, fault, languages[row]))
        return transcripts

    def _encode(self, clips: Sequence[np.ndarray]) -> Any:
        levelled = [clip / (2 * np.abs(clip).max() + 1e-9) for clip in clips]
        return self.model.model.encoder(self.features_of(levelled))

    def _text(self, tokens: list[int]) -> str:
        return self.processor.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def fastest_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        return torch.float16
    has_matrix_units = getattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    return torch.bfloat16 if device.type == "cpu" and has_matrix_units() else torch.float32
