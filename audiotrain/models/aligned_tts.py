"""tts/voice: speech that is given its alignment in training, and decides each phone's time before it makes a sound.

So it cannot skip or repeat a word, and it trains on crops of clips of any length.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice, pairwise
from numbers import Real
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor

from audiotrain.codec.base import Codec
from audiotrain.codec.vocoder import Vocoder
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.clip_table import Corpus
from audiotrain.data.batches import Batch
from audiotrain.models.generation import DecodedFrames, GenerationOptions, SpeechRequest, TextChunk
from audiotrain.models.losses import Loss, PhoneDuration, PhonePitch
from audiotrain.models.tts import TTSModel
from audiotrain.nn.conditioners import Conditioner, Conditions, Prompt
from audiotrain.nn.context import Context, to_device
from audiotrain.nn.decoding import Generators, next_frames
from audiotrain.nn.lm import CodeLanguageModel, LanguageModel, LMOutput
from audiotrain.nn.phones import AlignedConditioner, PhoneEncoder, Prosody
from audiotrain.text.phones import COMMA, GAP, QUESTION, STOP, Phone, phone_symbols, phones_of
from audiotrain.text.transcripts import BREAKS, split_text
from audiotrain.utils.cache_store import cache_folder
from audiotrain.utils.errors import UserError

if TYPE_CHECKING:
    from audiotrain.config.settings import Config

MAX_SYMBOLS = 400  # Of one chunk. A longer sentence is cut at its clauses.
CHUNK_SECONDS = 30  # About what that many take to say.
MAX_SEMITONES = 12
FRAMES_AT_ONCE = 40  # Before a listener may hear them.
CARRIED_SHARE = 0.25  # Of the window: the frames that each stretch of a sentence continues.

FEEDBACK_PASSES = 3  # In validation. Each reads the frames that the last predicted, at far less cost than generating.
# Within a sentence, a pause is kept from the shortest to the longest of these, in seconds.
PAUSE_SECONDS = {COMMA: (0.16, 0.35), STOP: (0.35, 0.6), QUESTION: (0.35, 0.6)}
WRAPPED_CHARACTERS = 55  # A line of at least this length that ends without a mark has only been wrapped.
LEADING_SECONDS = 0.06
TRAILING_SECONDS = 0.12
QUESTION_RISE = 8.0  # Semitones.
QUESTION_SECONDS = 0.25  # The least time that the rise takes.


class AlignedTTSModel(TTSModel):
    """A text-to-speech model that predicts each phone's duration and pitch, and then the frames."""

    family = "voice"
    configured_as = "voice"
    solvers = "solver=tts/voice"
    lm_class = CodeLanguageModel
    conditioner_class = AlignedConditioner
    longest_example = 8.0
    first_row_alone = True
    reliable_speeds = (0.25, 4)
    joins_sentences = False

    conditioner: AlignedConditioner
    lm: CodeLanguageModel

    @property
    def longest_generation(self) -> int:
        return self.frames(CHUNK_SECONDS)

    # Building and adapting

    @classmethod
    def lm_options(cls, config: Config, codec: Codec, conditioner: Conditioner) -> dict[str, Any]:
        vectors = codec.code_vectors()
        if vectors is None:
            raise UserError(f"tts/voice needs a codec's code_vectors(), and {codec.kind} has none. Use codec=vocoder.")
        options = {"code_width": vectors.shape[2], "input_noise": config.speech.input_noise}
        return options | ({"delay_pattern": [0] * codec.codebooks} if codec.independent_codebooks else {})

    @classmethod
    def from_config(
        cls,
        config: Config,
        clips: Sequence[Clip],
        texts: Sequence[str],
        codec: Codec,
        conditioner: Conditioner,
        lm: LanguageModel,
    ) -> Self:
        if not isinstance(conditioner.text, PhoneEncoder):
            raise UserError(
                "tts/voice reads phones, so conditioners.description._target_ must be a subclass of "
                "audiotrain.nn.phones.PhoneEncoder. Give another text encoder a name of its own under conditioners."
            )
        lm.start_from_codes(codec.code_vectors())
        aligned = AlignedConditioner(conditioner.dim, conditioner.text, conditioner.labels)
        return super().from_config(config, clips, texts, codec, aligned, lm)

    def adapt_to_text(self, config: Config, clips: Sequence[Clip]) -> list[str]:
        self.lm.input_noise = config.speech.input_noise
        return super().adapt_to_text(config, clips)

    # Training

    def batch_options(self, config: Config, corpus: Corpus, clips: Sequence[Clip]) -> dict[str, Any]:
        from audiotrain.labelling.alignments import align_corpus  # SciPy is slow to import.

        # The review's alignments are in the cache, unless a base model reads other symbols than the review used.
        cache = cache_folder(config.cache.path)
        reviewed = corpus.reviewed or [clip for clip in corpus.clips if clip.split != "test"]
        aligned = align_corpus(reviewed, self.texts_as_read(reviewed, cache), cache)
        by_clip = dict(zip(map(id, reviewed), aligned, strict=True))
        alignments = [by_clip[id(clip)] for clip in clips]
        tokenizer = self.conditioner.text.tokenizer
        phone_ids = [np.array(tokenizer.encode_phones(alignment.phones)) for alignment in alignments]
        return {"transcripts": self.texts_as_read(clips, cache), "alignments": alignments, "phone_ids": phone_ids}

    def forward(self, batch: Batch) -> LMOutput:
        context, predicted = self.conditioner(batch.conditions, batch.prosody, batch.tokens.shape[2])
        output = self._predict(batch, context)
        output.extras["prosody"] = predicted
        return output

    def default_losses(self, config: Config) -> dict[str, tuple[Loss, float]]:
        return super().default_losses(config) | {"duration": (PhoneDuration(), 1.0), "pitch": (PhonePitch(), 1.0)}

    def validation_error(self, batch: Batch) -> Tensor | None:
        """The squared error of the frames that the model predicts from its own frames.

        On minutes of audio the cross-entropy rises early, because the model grows overconfident while its likeliest
        tokens still improve. This error follows the WER and the MOS. It applies only to an autoregressive model.
        """
        if self.lm.overrides("compute_predictions", "generate"):
            return None
        context, _ = self.conditioner(batch.conditions, batch.prosody, batch.tokens.shape[2])
        predicted = batch.tokens
        for _ in range(FEEDBACK_PASSES):
            predicted = self.lm.teacher_forced_logits(predicted, context).argmax(-1)
        is_real = batch.tokens[:, 0] != self.lm.padding_token
        if not is_real.any():
            return torch.zeros(())

        def spectra(tokens: Tensor) -> Tensor:
            frames = tokens.transpose(0, 1)[:, is_real]
            if isinstance(self.codec, Vocoder):
                return self.codec.features(frames).envelope
            vectors = self.codec.code_vectors()
            assert vectors is not None
            return torch.stack([codebook[row] for codebook, row in zip(vectors, frames, strict=True)]).sum(0)

        mean_error = (spectra(predicted) - spectra(batch.tokens)).float().square().mean()
        return mean_error * int(is_real.sum()) * self.lm.codebooks

    def attention_map(self, prompt: Prompt, tokens: Tensor) -> Tensor | None:
        return None  # It is given its alignment.

    # Generating

    def check_options(self, *, pitch: float = 0.0, **common: Any) -> GenerationOptions:
        """As `TTSModel.check_options`. `pitch` shifts the voice by semitones."""
        if not isinstance(pitch, Real) or not -MAX_SEMITONES <= pitch <= MAX_SEMITONES:
            raise UserError(
                f"pitch must be a number from -{MAX_SEMITONES} to {MAX_SEMITONES} semitones, not {pitch!r}."
            )
        if pitch and not isinstance(self.codec, Vocoder):
            raise UserError(f"pitch needs codec=vocoder, and this voice has {self.codec.kind}. Leave it out.")
        return replace(super().check_options(**common), pitch=pitch)

    def make_request(self, text: str, options: GenerationOptions, seed: int) -> SpeechRequest:
        return super().make_request(with_full_stops(text), options, seed)

    def preview_request(
        self, prompt: Prompt, duration: float | None, options: GenerationOptions, seed: int
    ) -> SpeechRequest:
        shortened = replace(prompt, text=split_text(prompt.text, MAX_SYMBOLS)[0])
        return SpeechRequest(self, [TextChunk(shortened)], options, seed, size=1)

    @torch.no_grad()
    def decode_batch(
        self, prompts: Sequence[Prompt], options: GenerationOptions, generator: Generators
    ) -> Iterator[DecodedFrames]:
        """Training saw only a window at once, so each stretch of a sentence continues the end of the one before."""
        prosody = self.prosody(prompts)
        context = self._context(prompts, prosody)
        assert context.bias is not None
        lengths = _lengths(prosody)
        carried = int(CARRIED_SHARE * self.window)

        tokens = self._no_tokens().expand(len(prompts), -1, -1)
        while (done := tokens.shape[2]) < max(lengths):
            start = max(done - carried, 0)
            frames = min(start + self.window, max(lengths)) - done
            stretch = context._replace(bias=context.bias[:, start:])
            sampling = replace(options.sampling, max_frames=tuple(max(length - done, 0) for length in lengths))
            decoded = next_frames(self.lm, tokens[..., start:], frames, stretch, sampling, generator)
            for _ in range(0, frames, FRAMES_AT_ONCE):
                run = torch.cat(list(islice(decoded, FRAMES_AT_ONCE)), 2)
                tokens = torch.cat([tokens, run], 2)
                yield DecodedFrames(run, lengths)

    def postprocess(self, tokens: Tensor, options: GenerationOptions) -> Tensor:
        if not isinstance(self.codec, Vocoder):
            return tokens
        if options.speed != 1:
            tokens = self.codec.change_speed(tokens, options.speed)
        return self.codec.shift_pitch(tokens, options.pitch) if options.pitch else tokens

    @torch.no_grad()
    def prosody(self, prompts: Sequence[Prompt]) -> Prosody:
        """When and how high each phone of these prompts will be spoken."""
        _, predicted = self.conditioner(self._conditions(prompts))
        durations = torch.zeros_like(predicted.log_durations)
        semitones = torch.zeros_like(predicted.semitones)
        for row, prompt in enumerate(prompts):
            phones = [phone for phone in phones_of(prompt.text) if phone.symbol != GAP]
            seconds = predicted.log_durations[row, : len(phones)].exp() / self.codec.frame_rate
            seconds = with_pauses(phones, seconds)
            durations[row, : len(phones)] = seconds * self.codec.frame_rate / prompt.speed
            semitones[row, : len(phones)] = with_questions(phones, seconds, predicted.semitones[row, : len(phones)])
        return Prosody(durations.cumsum(1) - durations, durations, semitones)

    @torch.no_grad()
    def context(self, prompts: Sequence[Prompt]) -> Context:
        return self._context(prompts, self.prosody(prompts))

    def _with_recording(self, options: GenerationOptions, path: Any, text: str | None) -> GenerationOptions:
        raise UserError(
            "A tts/voice model speaks only in the voices that it was trained on, and takes no recording. "
            "To add one, fine-tune with init_from on a few minutes of it."
        )

    def _prompts(self, symbols: str, max_symbols: int, options: GenerationOptions) -> Iterator[Prompt]:
        """A chunk for each sentence. The model trains on crops, so its clips' length does not limit a chunk's."""
        # The model would blur phones that are far shorter or longer than any in training. The vocoder's tokens can be
        # stretched afterwards instead.
        speed = 1.0 if isinstance(self.codec, Vocoder) else options.speed
        chunks = (chunk for sentence in BREAKS[0].split(symbols) for chunk in split_text(sentence, MAX_SYMBOLS))
        return (Prompt(chunk, options.labels, speed=speed) for chunk in chunks if phone_symbols(chunk))

    def _planned_frames(self, prompt: Prompt) -> int:
        return _lengths(self.prosody([prompt]))[0]

    def _conditions(self, prompts: Sequence[Prompt], frames: int = 0) -> Conditions:
        return to_device(self.conditioner.encode_prompts(self._windowed(prompts, 0, frames)), self.device)

    def _context(self, prompts: Sequence[Prompt], prosody: Prosody) -> Context:
        frames = max(_lengths(prosody))
        context, _ = self.conditioner(self._conditions(prompts, frames), prosody, frames)
        return context.in_precision(self.lm.dtype)


def _lengths(prosody: Prosody) -> list[int]:
    """Each row's length in frames."""
    return [math.ceil(frames) for frames in prosody.durations.sum(1).tolist()]


# Phrasing: the pauses and intonation that a text's layout and punctuation ask for, over those that the model predicts.


def with_full_stops(text: str) -> str:
    """Add a full stop to each heading and list item that ends without a mark, and has no blank line after it."""
    lines = [line.strip() for line in text.splitlines()]
    for index, (line, next_line) in enumerate(pairwise(lines)):
        if line[-1:].isalnum() and next_line and len(line) < WRAPPED_CHARACTERS:
            lines[index] = f"{line}."
    return "\n".join(lines)


def with_pauses(phones: Sequence[Phone], seconds: Tensor) -> Tensor:
    """[S] durations in which every mark is heard, although a speaker may have read past many."""
    seconds = seconds.clone()
    for index, phone in enumerate(phones):
        if phone.is_pause:
            seconds[index] = seconds[index].clamp(*PAUSE_SECONDS[phone.symbol])
    seconds[0] = LEADING_SECONDS
    seconds[-1] = TRAILING_SECONDS
    return seconds


def with_questions(phones: Sequence[Phone], seconds: Tensor, semitones: Tensor) -> Tensor:
    """[S] pitches that rise before each question mark, from the last stressed vowel on.

    Half an hour of reading holds too few questions to learn that from.
    """
    semitones = semitones.clone()
    phrase_start = 1
    for index, phone in enumerate(phones):
        if phone.symbol == QUESTION:
            level = semitones[phrase_start:index].median()
            first = _start_of_rise(phones, seconds, phrase_start, index)
            lengths = seconds[first:index]
            progress = (lengths.cumsum(0) - lengths / 2) / lengths.sum()
            semitones[first:index] = level + QUESTION_RISE * (progress / progress[-1] - 0.15)
            semitones[index] = semitones[index - 1]
        if phone.is_pause:
            phrase_start = index + 1
    return semitones


def _start_of_rise(phones: Sequence[Phone], seconds: Tensor, phrase_start: int, end: int) -> int:
    """The index of the phone at which a question's rise begins. Letters have no stress, so then only time counts."""
    has_stress = any(phone.stress for phone in phones[phrase_start:end])
    is_past_stress = not has_stress
    for first in range(end - 1, phrase_start, -1):
        is_past_stress = is_past_stress or phones[first].stress > 0
        if is_past_stress and torch.sum(seconds[first:end]) >= QUESTION_SECONDS:
            return first
    return phrase_start
