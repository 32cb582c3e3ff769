"""tts/voice: speech that is given its alignment in training, and decides each phone's time before it makes a sound.

So it cannot skip or repeat a word, and it trains on crops of clips of any length.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice, pairwise
from numbers import Real
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
import torch
from torch import Tensor

from audiotrain.codec.base import Codec
from audiotrain.codec.vocoder import Vocoder
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.clip_table import Corpus
from audiotrain.data.batches import Batch
from audiotrain.models.losses import Loss, PhoneDuration, PhonePitch
from audiotrain.models.takes import NothingToSay, Round, Script, SpeechTake, Take, TextChunk, VoicePrompt
from audiotrain.models.tts import TTSModel
from audiotrain.nn.conditioners import Conditioner, Conditions, Prompt
from audiotrain.nn.context import Context, to_device
from audiotrain.nn.decoding import Generators, Sampling, next_frames
from audiotrain.nn.lm import CodeLanguageModel, LanguageModel, LMOutput
from audiotrain.nn.phones import AlignedConditioner, PhoneEncoder, Prosody
from audiotrain.text.phones import COMMA, GAP, QUESTION, STOP, Phone, phone_symbols, phones_of
from audiotrain.text.transcripts import BREAKS, split_text
from audiotrain.utils.cache_store import cache_folder
from audiotrain.utils.errors import UserError

if TYPE_CHECKING:
    from audiotrain.config.settings import Settings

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

    conditioner: AlignedConditioner
    lm: CodeLanguageModel

    @property
    def longest_generation(self) -> int:
        return self.frames(CHUNK_SECONDS)

    # Building and adapting

    @classmethod
    def lm_options(cls, settings: Settings, codec: Codec, conditioner: Conditioner) -> dict[str, Any]:
        vectors = codec.code_vectors()
        if vectors is None:
            raise UserError(f"tts/voice needs a codec's code_vectors(), and {codec.kind} has none. Use codec=vocoder.")
        options = {"code_width": vectors.shape[2], "input_noise": settings.speech.input_noise}
        return options | ({"delay_pattern": [0] * codec.codebooks} if codec.independent_codebooks else {})

    @classmethod
    def from_config(
        cls,
        settings: Settings,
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
        return super().from_config(settings, clips, texts, codec, aligned, lm)

    def adapt_to_text(self, settings: Settings, clips: Sequence[Clip]) -> list[str]:
        self.lm.input_noise = settings.speech.input_noise
        return super().adapt_to_text(settings, clips)

    # Training

    def batch_options(self, settings: Settings, corpus: Corpus, clips: Sequence[Clip]) -> dict[str, Any]:
        from audiotrain.labelling.alignments import align_corpus  # SciPy is slow to import.

        # The review's alignments are in the cache, unless a base model reads other symbols than the review used.
        cache = cache_folder(settings.cache.path)
        reviewed = corpus.reviewed or [clip for clip in corpus.clips if clip.split != "test"]
        by_clip = dict(
            zip(map(id, reviewed), align_corpus(reviewed, self.texts_as_read(reviewed, cache), cache), strict=True)
        )
        alignments = [by_clip[id(clip)] for clip in clips]
        tokenizer = self.conditioner.text.tokenizer
        phone_ids = [np.array(tokenizer.encode_phones(alignment.phones)) for alignment in alignments]
        return {"transcripts": self.texts_as_read(clips, cache), "alignments": alignments, "phone_ids": phone_ids}

    def forward(self, batch: Batch) -> LMOutput:
        context, predicted = self.conditioner(batch.conditions, batch.prosody, batch.tokens.shape[2])
        output = self._predict(batch, context)
        output.extras["prosody"] = predicted
        return output

    def default_losses(self, settings: Settings) -> dict[str, tuple[Loss, float]]:
        return super().default_losses(settings) | {"duration": (PhoneDuration(), 1.0), "pitch": (PhonePitch(), 1.0)}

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

    def generate_pieces(self, texts: Sequence[str], *, pitch: float = 0.0, **options: Any) -> Script:
        """As `TTSModel.generate_pieces`, with a chunk for each sentence. `pitch` shifts the voice by semitones."""
        if not isinstance(pitch, Real) or not -MAX_SEMITONES <= pitch <= MAX_SEMITONES:
            raise UserError(
                f"pitch must be a number from -{MAX_SEMITONES} to {MAX_SEMITONES} semitones, not {pitch!r}."
            )
        script = super().generate_pieces([with_full_stops(text) for text in texts], **options)
        if not pitch:
            return script
        codec = self.codec
        if not isinstance(codec, Vocoder):
            raise UserError(f"pitch needs codec=vocoder, and this voice has {codec.kind}. Leave it out.")
        return replace(script, retouch=partial(codec.shift_pitch, semitones=pitch))

    def perform(self, takes: Sequence[Take]) -> Round:
        """One sentence of each take. A take's first sentence can be heard before it is complete."""
        rows = cast(Sequence[SpeechTake], takes)
        prompts = [row.chunk.prompt for row in rows]
        generators = [row.generator() for row in rows]
        unfinished = dict(enumerate(rows))
        for tokens, lengths in self._stretches(prompts, self._no_tokens(), rows[0].script.sampling, generators):
            for row, take in list(unfinished.items()):
                so_far = tokens[row, :, : lengths[row]]
                if so_far.shape[1] == lengths[row]:
                    del unfinished[row]
                    yield take, take.rest_of_chunk(self._at_speed(so_far, prompts[row]))
                elif not take.chunks_done:
                    yield take, take.so_far(self._at_speed(so_far, prompts[row]))
                else:
                    yield take, np.zeros(0, np.float32)

    def sample_previews(self, prompts: Sequence[Prompt], duration: float | None, seed: int) -> list[Tensor]:
        shortened = [replace(prompt, text=split_text(prompt.text, MAX_SYMBOLS)[0]) for prompt in prompts]
        return self._decode(shortened, self._no_tokens(), self.sampling, self._generator(seed))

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

    @classmethod
    def family_options(cls) -> list[str]:
        return [*TTSModel.family_options(), "pitch"]

    # From a request to a plan.

    def _check_speed(self, speed: float) -> None:
        if not isinstance(speed, Real) or not 0.25 <= speed <= 4:
            raise UserError(f"speed must be a number from 0.25 to 4, not {speed!r}.")

    def _read_voice_prompt(self, path: Any, text: str | None, lexicon: Any = None) -> VoicePrompt:
        if path is not None or text is not None:
            raise UserError(
                "A tts/voice model speaks only in the voices that it was trained on, and takes no recording. "
                "To add one, fine-tune with init_from on a few minutes of it."
            )
        return super()._read_voice_prompt(None, None)

    def _plan(
        self, transcripts: list[str], labels: dict[str, str], speed: float, voice_prompt: VoicePrompt
    ) -> list[TextChunk]:
        plan = []
        for text_index, transcript in enumerate(transcripts):
            sentences = BREAKS[0].split(transcript)
            chunks = [chunk for sentence in sentences for chunk in split_text(sentence, MAX_SYMBOLS)]
            spoken = [chunk for chunk in chunks if phone_symbols(chunk)]
            if not spoken:
                raise NothingToSay(f"There is nothing to say in {transcript!r}. Give a text with at least one word.")
            plan += [TextChunk(text_index, Prompt(chunk, labels, speed=speed)) for chunk in spoken]
        return plan

    def _planned_frames(self, prompt: Prompt) -> int:
        """With the vocoder these are the frames at speed 1, which the model makes before their speed is changed."""
        return _lengths(self.prosody([replace(prompt, speed=1.0) if isinstance(self.codec, Vocoder) else prompt]))[0]

    # From a plan to tokens.

    def _batches(self, plan: list[TextChunk]) -> Iterator[list[TextChunk]]:
        """The first sentence is made alone, so that a stream starts as soon as it can."""
        yield plan[:1]
        yield from super()._batches(plan[1:])

    def _decode(self, prompts: list[Prompt], prefix: Tensor, sampling: Sampling, generator: Generators) -> list[Tensor]:
        tokens, lengths = deque(self._stretches(prompts, prefix, sampling, generator), maxlen=1).pop()
        rows = zip(tokens, lengths, prompts, strict=True)
        return [self._at_speed(row[:, :length], prompt) for row, length, prompt in rows]

    def _at_speed(self, tokens: Tensor, prompt: Prompt) -> Tensor:
        if prompt.speed == 1 or not isinstance(self.codec, Vocoder):
            return tokens
        return self.codec.change_speed(tokens, prompt.speed)

    @torch.no_grad()
    def _stretches(
        self, prompts: list[Prompt], prefix: Tensor, sampling: Sampling, generator: Generators
    ) -> Iterator[tuple[Tensor, list[int]]]:
        """The [B, K, T] tokens so far, and how many frames each row will have, before `_at_speed`.

        Training saw only a window at once, so each stretch continues the end of the one before.
        """
        if isinstance(self.codec, Vocoder):
            # Given phones far shorter or longer than any in training, the model would blur them.
            prompts = [replace(prompt, speed=1.0) for prompt in prompts]
        prosody = self.prosody(prompts)
        context = self._context(prompts, prosody)
        assert context.bias is not None
        lengths = _lengths(prosody)
        carried = int(CARRIED_SHARE * self.window)

        tokens = prefix.expand(len(prompts), -1, -1)
        while tokens.shape[2] < max(lengths):
            start = max(tokens.shape[2] - carried, 0)
            frames = min(start + self.window, max(lengths)) - tokens.shape[2]
            stretch = context._replace(bias=context.bias[:, start:])
            made = next_frames(self.lm, tokens[..., start:], frames, stretch, sampling, generator)
            for _ in range(0, frames, FRAMES_AT_ONCE):
                tokens = torch.cat([tokens, *islice(made, FRAMES_AT_ONCE)], 2)
                yield tokens, lengths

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
    """Add a full stop to each heading, list item and paragraph that ends without a mark."""
    lines = [line.strip() for line in text.splitlines()]
    for index, (line, next_line) in enumerate(pairwise(lines)):
        is_wrapped = len(line) >= WRAPPED_CHARACTERS and next_line
        if line[-1:].isalnum() and not is_wrapped:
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
