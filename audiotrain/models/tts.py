"""The text-to-speech family that finds its own alignment. It trains on whole clips, and learns an end token."""

from __future__ import annotations

import math
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
import torch
from torch import Tensor

from audiotrain.codec.base import Codec
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.clip_table import Corpus, texts_of
from audiotrain.data import review
from audiotrain.models.base import AudioLM, Chunk
from audiotrain.models.losses import CTC, Loss
from audiotrain.models.pace import ANYONE, SpeechProfile
from audiotrain.models.takes import (
    DurationCap,
    NothingToSay,
    Round,
    Script,
    SpeechTake,
    Take,
    TextChunk,
    VoicePrompt,
    as_texts,
    one_text,
    options_of,
    refuse_unknown,
)
from audiotrain.nn.attention import CrossAttention
from audiotrain.nn.conditioners import Conditioner, Prompt
from audiotrain.nn.decoding import Generators, Sampling, continue_tokens
from audiotrain.nn.lm import LanguageModel
from audiotrain.text.language import foreign_letters, foreign_passages
from audiotrain.text.lexicon import LexiconSource, merge_lexicons, read_lexicon
from audiotrain.text.phonemes import RULES, is_ipa, unreadable_words, why_unreadable
from audiotrain.text.tokenizers import CharacterTokenizer
from audiotrain.text.transcripts import split_text, to_symbols, words_without_phonemes
from audiotrain.utils import console
from audiotrain.utils.cache_store import cache_folder
from audiotrain.utils.console import count
from audiotrain.utils.errors import UserError, listing
from audiotrain.utils.files import StrPath

if TYPE_CHECKING:
    from audiotrain.config.settings import Settings

CHUNKS_AT_ONCE = 16
PAUSE_SECONDS = 0.15  # Between the chunks of a long text.
EARLIEST_END = 0.8  # Of the planned length.
LATEST_END = 1.5  # Of the planned length, with a second on top.
QUOTED_SYMBOLS = 60  # Of a chunk, in a warning.


class TTSModel(AudioLM):
    """A text-to-speech model."""

    family = "speech"
    configured_as = "speech"
    solvers = "solver=tts or solver=tts/mini"
    makes = "speech"
    default_label = "speaker"

    def __init__(
        self,
        codec: Codec,
        conditioner: Conditioner,
        lm: LanguageModel,
        window: int,
        sampling: Sampling,
        *,
        speaking: SpeechProfile,
    ) -> None:
        super().__init__(codec, conditioner, lm, window, sampling)
        self.speaking = speaking

    @property
    def speakers(self) -> list[str]:
        return self.labels.get("speaker", [])

    @property
    def tokenizer(self) -> CharacterTokenizer:
        assert self.conditioner.text is not None
        return cast(CharacterTokenizer, self.conditioner.text.tokenizer)

    def to_config(self) -> dict[str, Any]:
        return {"speaking": asdict(self.speaking)}

    # Building and adapting

    @classmethod
    def training_texts(cls, settings: Settings, clips: Sequence[Clip]) -> Sequence[str]:
        return review.transcript_symbols(settings, clips, cls.family)

    @classmethod
    def lm_options(cls, settings: Settings, codec: Codec, conditioner: Conditioner) -> dict[str, Any]:
        return {"end_token": settings.speech.end_token, "ctc_symbols": _ctc_symbols(settings, conditioner)}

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
        language = review.language_for(settings, clips)
        speaking = SpeechProfile.measure(clips, texts, language, review.reads_phonemes(settings, clips, cls.family))
        speaking = replace(speaking, lexicon=read_lexicon(settings.speech.lexicon))
        return cls(codec, conditioner, lm, window=1, sampling=Sampling(), speaking=speaking)

    def fixed_settings(self) -> dict[str, Any]:
        return {"speech.phonemes": self.speaking.phonemes, "speech.end_token": self.lm.end_token}

    def adapt_to_text(self, settings: Settings, clips: Sequence[Clip]) -> list[str]:
        if settings.datasource.default_caption and self.takes_labels:
            raise UserError(
                f"datasource.default_caption describes a voice for Parler-TTS, and {settings.init_from} is not one."
            )
        old = self.speaking
        language = review.language_for(settings, clips, otherwise=old.language)
        lexicon = merge_lexicons(old.lexicon, read_lexicon(settings.speech.lexicon))
        changes = review.check_transcripts(settings, clips, language, old.phonemes, lexicon)
        if language != old.language:
            changes.append(f"the language changes from {old.language} to {language}")
        self.speaking = replace(old, language=language, lexicon=lexicon, phoneme_rules=RULES)

        texts = self.texts_as_read(clips, cache_folder(settings.cache.path))
        new = SpeechProfile.measure(clips, texts, language, old.phonemes)
        # The new speakers come first, so that the commonest of them is the default speaker.
        earlier_paces = {speaker: pace for speaker, pace in old.paces.items() if speaker not in new.paces}
        self.speaking = replace(self.speaking, paces=new.paces | earlier_paces, longest=max(old.longest, new.longest))
        changes += self._grow_vocabulary(texts)

        before, after = self.lm.ctc_symbols, _ctc_symbols(settings, self.conditioner)
        if after != before:
            self.lm.resize_ctc(after)
            change = "then removed" if not after else "grown" if before else "new"
            changes.append(f"{change}: the head for speech.ctc_weight={settings.speech.ctc_weight:g}")
        return changes

    def refresh_text(self, settings: Settings) -> list[str]:
        old = self.speaking.lexicon
        # The entries that came with a base model are in no file.
        new = merge_lexicons(old if settings.init_from else {}, read_lexicon(settings.speech.lexicon))
        self.speaking = replace(self.speaking, lexicon=new)
        changed = [written for written in old | new if old.get(written) != new.get(written)]
        return [f"lexicon: {listing(changed)}"] if changed else []

    # Text

    def symbols(
        self, texts: Sequence[str], cache: Path | None = None, lexicon: LexiconSource | None = None
    ) -> Sequence[str]:
        """Texts as the model reads them. `lexicon`, a file or a dict, adds to the voice's own and overrides it."""
        speaking = self.speaking
        entries = merge_lexicons(speaking.lexicon, read_lexicon(lexicon))
        return to_symbols(texts, speaking.language, speaking.phonemes, cache, entries, speaking.phoneme_rules)

    def texts_as_read(self, clips: Sequence[Clip], cache: Path) -> Sequence[str]:
        return self.symbols(texts_of(clips), cache)

    def transcript(self, text: str, cache: Path | None = None) -> str:
        return self.symbols([text], cache)[0]

    def text_to_type(self, prompt: Prompt, clip: Clip | None) -> str:
        return clip.text if clip else prompt.text or "TEXT"  # As written, and not as the model's symbols.

    def text_summary(self, clips: Sequence[Clip]) -> str | None:
        line = f"transcripts in language {self.speaking.language}"
        if hasattr(self.tokenizer, "symbols"):  # A custom text encoder's tokenizer need not list them.
            unit = "phoneme symbol" if self.speaking.phonemes else "character"
            line += f", as {count(len(self.tokenizer.symbols), unit)}"
        if self.speaking.lexicon:
            line += f", with a lexicon of {count(len(self.speaking.lexicon), 'word')}"
        return line

    # Training

    def batch_options(self, settings: Settings, corpus: Corpus, clips: Sequence[Clip]) -> dict[str, Any]:
        return {
            "transcripts": self.texts_as_read(clips, cache_folder(settings.cache.path)),
            "with_transcript_ids": True,
        }

    def default_losses(self, settings: Settings) -> dict[str, tuple[Loss, float]]:
        losses = super().default_losses(settings)
        if self.lm.ctc_symbols:
            losses["ctc"] = (CTC(), settings.speech.ctc_weight)
        return losses

    @torch.no_grad()
    def attention_map(self, prompt: Prompt, tokens: Tensor) -> Tensor | None:
        """That of the sharpest head. A diagonal shows that the model has learnt to read."""
        context = self.context([self._at_usual_pace(prompt)])
        if context is None or self.conditioner.text is None or self.conditioner.text.place != "cross":
            return None
        maps: list[Tensor] = []
        with ExitStack() as hooks:
            for layer in self.lm.modules():
                if isinstance(layer, CrossAttention):
                    hooks.enter_context(
                        layer.register_forward_pre_hook(partial(_record_weights, maps), with_kwargs=True)
                    )
            self.lm.teacher_forced_logits(tokens[None], context)
        if not maps:
            return None
        first = context.prefix_length + self.lm.delay_pattern.min_delay
        heads = torch.cat(maps)[:, first : first + tokens.shape[1]]  # [heads of all layers, T, S]
        # Sharp along both axes: a head that attends to one symbol throughout is not an alignment.
        return heads[(heads.amax(2).mean(1) * heads.amax(1).mean(1)).argmax()].T

    # Generating

    def generate(self, text: str | Sequence[str] = "", **options: Any) -> np.ndarray | list[np.ndarray]:
        """Mono float32 speech at `sample_rate`: [samples] for one text, and a list of those for a list.

        Takes the options of `generate_pieces`.
        """
        clips = []
        for tokens in self._chunks_by_text(text, options):
            clips.append(np.concatenate([chunk.samples for chunk in self._to_chunks(tokens)]))
        return clips[0] if isinstance(text, str) else clips

    def generate_tokens(self, text: str | Sequence[str], **options: Any) -> Tensor | list[Tensor]:
        """Codec tokens, [K, T], for one text or for each of a list."""
        tokens = [torch.cat(chunks, 1) for chunks in self._chunks_by_text(text, options)]
        return tokens[0] if isinstance(text, str) else tokens

    def stream(self, text: str = "", **options: Any) -> Iterator[Chunk]:
        chunks = self.generate_pieces(one_text(text), **options)
        return self._to_chunks(tokens for _, tokens in chunks)

    def generate_pieces(
        self,
        texts: Sequence[str],
        *,
        speaker: str | None = None,
        speed: float = 1.0,
        lexicon: LexiconSource | None = None,
        prompt_audio: StrPath | None = None,
        prompt_text: str | None = None,
        duration: float | None = None,
        labels: Mapping[str, str] | None = None,
        conditions: Mapping[str, Any] | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        guidance: float | None = None,
        seed: int | None = None,
        **unknown: Any,
    ) -> Script:
        """The tokens of each chunk that a text is spoken in, with the text's index. `duration` caps each text's length.

        With `prompt_audio`, every chunk continues that recording, whose audio is left out of the result. `conditions`
        are as for music. They start with each text, and speech that outlasts them goes on without them.
        """
        refuse_unknown(unknown, self.option_names())
        self._check_speed(speed)
        transcripts = self._checked_symbols(texts, lexicon)
        sampling = self._sampling(temperature=temperature, top_k=top_k, top_p=top_p, guidance=guidance)
        max_frames = sys.maxsize if duration is None else self.frames(duration)
        cap = DurationCap(max_frames, pause_frames=math.ceil(PAUSE_SECONDS * self.codec.frame_rate))
        voice_prompt = self._read_voice_prompt(prompt_audio, prompt_text, lexicon)

        if speaker is not None:
            labels = {**(labels or {}), "speaker": speaker}
        given = self._read_conditions(conditions)
        labels = self._choose_voice(self._known_labels(labels or {}) | given.texts, bool(voice_prompt.symbols))

        plan = self._plan(transcripts, labels, speed, voice_prompt)
        if given.features:
            plan = list(self._with_features(plan, given.features, cap.pause_frames - voice_prompt.frames))
        decided = (plan, voice_prompt.tokens, sampling, self._generator(seed), cap)
        return Script(*decided, spoken=self._speak(*decided))

    def take(self, text: str, **options: Any) -> SpeechTake:
        script = self.generate_pieces(one_text(text), **options)
        key = object() if script.prefix.shape[1] else script.sampling
        pause_samples = round(PAUSE_SECONDS * self.sample_rate)
        return SpeechTake(key, script=script, codec=self.codec, pause_samples=pause_samples)

    def perform(self, takes: Sequence[Take]) -> Round:
        """One chunk of each."""
        rows = cast(Sequence[SpeechTake], takes)
        script = rows[0].script
        prompts = [row.chunk.prompt for row in rows]
        spoken = self._decode(prompts, script.prefix, script.sampling, [row.generator() for row in rows])
        for take, prompt, tokens in zip(rows, prompts, spoken, strict=True):
            self._warn_if_unended(prompt, script.prefix, tokens)
            yield take, self._end_chunk(take, tokens)

    def _end_chunk(self, take: SpeechTake, tokens: Tensor) -> np.ndarray:
        return take.rest_of_chunk(tokens)

    def sample_previews(self, prompts: Sequence[Prompt], duration: float | None, seed: int) -> list[Tensor]:
        timed = [self._at_usual_pace(prompt) for prompt in prompts]
        return self._decode(timed, self._no_tokens(), self.sampling, self._generator(seed))

    @classmethod
    def family_options(cls) -> list[str]:
        return options_of(cls.generate_pieces)

    # From a request to a plan.

    def _check_speed(self, speed: float) -> None:
        if not 0.25 <= speed <= 4:
            raise UserError(f"speed must be from 0.25 to 4, not {speed}.")
        if not 0.8 <= speed <= 1.25:
            console.warn(f"at speed {speed:g} the model may drop or repeat words. It does best from 0.85 to 1.15.")

    def _checked_symbols(self, texts: Sequence[str], lexicon: LexiconSource | None = None) -> list[str]:
        added = read_lexicon(lexicon)
        entries = merge_lexicons(self.speaking.lexicon, added)
        transcripts = self.symbols([self._readable(text, entries) for text in texts], lexicon=added)
        for text, transcript in zip(texts, transcripts, strict=True):
            if not any(character.isalnum() for character in transcript):
                raise NothingToSay(f"There is nothing to say in {text!r}. Give a text with at least one word.")
        unseen = self._unseen(transcripts)
        if unseen:
            console.warn(f"the model never saw these symbols, and may stumble on them: {listing(map(repr, unseen))}.")
        return list(transcripts)

    def _readable(self, text: str, lexicon: Mapping[str, str]) -> str:
        """The text without its words in scripts that the voice cannot read."""
        speaking = self.speaking
        if is_ipa(text):
            return text
        passages = foreign_passages(text, speaking.language, lexicon)
        passages = [passage for passage in passages if not self._learnt_script(passage[0])]
        if passages:
            quoted = listing((repr(passage[0][:QUOTED_SYMBOLS]) for passage in passages), most=3)
            cause = f"voice's language is {speaking.language}, so it cannot read {quoted}"
            for passage in reversed(passages):
                text = f"{text[: passage.start()]} {text[passage.end() :]}"
            if not any(character.isalpha() for character in text):
                raise NothingToSay(f"The {cause}. Use a voice of that language, or respell the words in a lexicon.")
            console.warn(f"the {cause}, which is left out. A lexicon can respell it.")
        if speaking.phonemes and speaking.phoneme_rules == RULES:
            [words] = words_without_phonemes([text], speaking.language, lexicon)
            if words:
                raise NothingToSay(f"{why_unreadable(words, speaking.language)}.")
        return text

    def _learnt_script(self, passage: str) -> bool:
        """Whether the voice can read a passage in another language's script, as one that was trained on it can."""
        speaking = self.speaking
        if speaking.phonemes:  # Before RULES, nothing stopped a Hindi voice from being trained as English.
            return speaking.phoneme_rules < RULES and not unreadable_words(passage, speaking.language)
        letters = set(foreign_letters(passage.lower(), speaking.language))
        return 2 * len(self._unseen(sorted(letters))) < len(letters)

    def _unseen(self, transcripts: Sequence[str]) -> list[str]:
        return self.tokenizer.unseen("".join(transcripts))

    def _read_voice_prompt(
        self, path: StrPath | None, text: str | None, lexicon: LexiconSource | None = None
    ) -> VoicePrompt:
        if path is None and text is None:
            return VoicePrompt(self._no_tokens(), "")
        if path is None or text is None:
            raise UserError("A prompt needs both its recording and its words: --prompt-audio and --prompt-text.")
        samples = self._end_of_recording(path, self.window)
        if len(samples) == self.window * self.codec.hop:
            limit = self.window / self.codec.frame_rate
            raise UserError(f"{path} is over the {limit:g} s that the model can hold. Give a few seconds.")
        return VoicePrompt(self.to_tokens(samples), self._checked_symbols([text], lexicon)[0] + " ")

    def _choose_voice(self, labels: dict[str, str], has_recording: bool) -> dict[str, str]:
        """The labels, with a speaker where nothing else says who speaks."""
        if "speaker" in labels or has_recording:
            return labels
        return labels | self._default_speaker()

    def _default_speaker(self) -> dict[str, str]:
        """The label of the commonest speaker, if the model has one."""
        commonest = self.speaking.commonest_speaker
        if commonest not in self.speakers:
            return {}
        others = [name for name in self.speakers if name != commonest]
        if others:
            console.warn(f"no speaker was chosen, so {commonest} speaks. Others: {listing(others)}.")
        return {"speaker": commonest}

    def _plan(
        self, transcripts: list[str], labels: dict[str, str], speed: float, voice_prompt: VoicePrompt
    ) -> list[TextChunk]:
        """Split each text's symbols into chunks of a length that training saw, and give each its frames."""
        longest = self.speaking.longest
        max_symbols = max(longest - len(voice_prompt.symbols), longest // 2, 1)
        if voice_prompt.symbols:  # The recording sets the pace.
            recorded = Prompt(voice_prompt.symbols.removesuffix(" "), labels)
            speed *= self._usual_frames(recorded) / voice_prompt.frames

        plan = []
        for text_index, transcript in enumerate(transcripts):
            for symbols in split_text(transcript, max_symbols):
                frames = math.ceil(self._usual_frames(Prompt(symbols, labels)) / speed)
                prompt = Prompt(voice_prompt.symbols + symbols, labels, voice_prompt.frames + frames)
                plan.append(TextChunk(text_index, prompt))
        return plan

    def _with_features(self, plan: list[TextChunk], features: dict[str, np.ndarray], gap: int) -> Iterator[TextChunk]:
        """Give each chunk the features from its planned start on. `gap` frames lie between two chunks."""
        starts: Counter[int] = Counter()
        for text_index, prompt in plan:
            rest = {name: whole[starts[text_index] :] for name, whole in features.items()}
            yield TextChunk(text_index, replace(prompt, features=rest))
            starts[text_index] += self._planned_frames(prompt) + gap

    def _planned_frames(self, prompt: Prompt) -> int:
        return prompt.frames

    def _usual_frames(self, prompt: Prompt) -> float:
        speaker = prompt.labels.get("speaker", ANYONE)
        return self.speaking.seconds(prompt.text, speaker) * self.codec.frame_rate

    def _at_usual_pace(self, prompt: Prompt) -> Prompt:
        return replace(prompt, frames=math.ceil(self._usual_frames(prompt)))

    # From a plan to tokens.

    def _speak(
        self, plan: list[TextChunk], prefix: Tensor, sampling: Sampling, generator: torch.Generator, cap: DurationCap
    ) -> Iterator[tuple[int, Tensor]]:
        with console.progress("Speaking", len(plan)) as advance:
            for chunks in self._batches(plan):
                rows = self._decode([chunk.prompt for chunk in chunks], prefix, sampling, generator)
                advance(len(chunks))
                for chunk, tokens in zip(chunks, rows, strict=True):
                    self._warn_if_unended(chunk.prompt, prefix, tokens)
                    trimmed = cap.trim(chunk.text_index, tokens)
                    if trimmed is not None:
                        yield chunk.text_index, trimmed

    def _batches(self, plan: list[TextChunk]) -> Iterator[list[TextChunk]]:
        for start in range(0, len(plan), CHUNKS_AT_ONCE):
            yield plan[start : start + CHUNKS_AT_ONCE]

    def _decode(self, prompts: list[Prompt], prefix: Tensor, sampling: Sampling, generator: Generators) -> list[Tensor]:
        """[K, T] tokens for each prompt, which continue the [K, P] prefix."""
        planned = [prompt.frames - prefix.shape[1] for prompt in prompts]
        max_frames = [self._max_frames(frames) for frames in planned]
        # With progress positions, an end long before the plan's has always left words out.
        earliest_end = EARLIEST_END if self.lm.config.progress else 0
        sampling = replace(sampling, min_frames=tuple(earliest_end * frames for frames in planned))

        first = -prefix.shape[1]
        context = self.context(self._windowed(prompts, first, max(max_frames) - first, self._lead_in(prompts, prefix)))
        rows = continue_tokens(
            self.lm, prefix.expand(len(prompts), -1, -1), max(max_frames), context, sampling, generator
        )
        unpadded = [row[:, row[0] != self.lm.padding_token] for row in rows]
        return [row[:, :limit] for row, limit in zip(unpadded, max_frames, strict=True)]

    def _max_frames(self, planned: int) -> int:
        """The most frames that a chunk may take. Without an end token, it takes exactly those planned."""
        if not self.lm.end_token:
            return planned
        return round(LATEST_END * planned + self.codec.frame_rate)

    def _warn_if_unended(self, prompt: Prompt, prefix: Tensor, tokens: Tensor) -> None:
        frames = tokens.shape[1]
        if self.lm.end_token and frames == self._max_frames(prompt.frames - prefix.shape[1]):
            ending = prompt.text[-QUOTED_SYMBOLS:]
            seconds = frames / self.codec.frame_rate
            console.warn(f"{ending!r} reached its length cap of {seconds:.1f} s without ending. Try another seed.")

    # From chunks to whole texts.

    def _chunks_by_text(self, text: str | Sequence[str], options: dict[str, Any]) -> list[list[Tensor]]:
        by_text = defaultdict(list)
        for text_index, tokens in self.generate_pieces(as_texts(text), **options):
            by_text[text_index].append(tokens)
        return list(by_text.values())

    def _to_chunks(self, chunks: Iterable[Tensor]) -> Iterator[Chunk]:
        pause_samples = 0
        for tokens in chunks:
            yield Chunk(np.pad(self.to_audio(tokens), (pause_samples, 0)), tokens)
            pause_samples = round(PAUSE_SECONDS * self.sample_rate)


def _ctc_symbols(settings: Settings, conditioner: Conditioner) -> int:
    """How many symbols the CTC head must tell apart, or 0 for no head."""
    if not settings.speech.ctc_weight or conditioner.text is None:
        return 0
    if not isinstance(conditioner.text.tokenizer, Sized):
        raise UserError("speech.ctc_weight needs the number of the text encoder's ids. Give its tokenizer a __len__.")
    return len(conditioner.text.tokenizer)


def _record_weights(maps: list[Tensor], layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    maps.append(layer.weights(*args, **kwargs)[0])
