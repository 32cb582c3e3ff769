"""Speaking: text of any length, in a chosen voice and at a chosen speed."""

import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from audiotrain.codec.base import Codec
from audiotrain.models.alignment import sharpest_attention
from audiotrain.models.arguments import one_text, options_of, refuse_unknown, texts_of
from audiotrain.models.base import AudioLM, Chunk
from audiotrain.models.pace import ANYONE, SpeechProfile
from audiotrain.models.pieces import DurationCap, NothingToSay, Script, TextChunk, VoicePrompt
from audiotrain.models.speech_takes import SpeechTake
from audiotrain.models.takes import Round, Take
from audiotrain.nn.conditioners.conditioner import Conditioner
from audiotrain.nn.conditioners.prompts import Prompt
from audiotrain.nn.decoding import continue_tokens
from audiotrain.nn.lm import LanguageModel
from audiotrain.nn.sampling import Generators, Sampling
from audiotrain.text.language import foreign_letters, foreign_passages
from audiotrain.text.lexicon import LexiconSource, merge_lexicons, read_lexicon
from audiotrain.text.phonemes import RULES, is_ipa, unreadable_words, why_unreadable
from audiotrain.text.tokenizers import CharacterTokenizer
from audiotrain.text.transcripts import split_text, to_symbols, words_without_phonemes
from audiotrain.utils import console
from audiotrain.utils.errors import UserError, listing
from audiotrain.utils.files import StrPath

PIECES_AT_ONCE = 16
PAUSE_SECONDS = 0.15  # Between the pieces of a long text.
EARLIEST_END = 0.8  # Of the planned length.
LATEST_END = 1.5  # Of the planned length, with a second on top.
QUOTED_SYMBOLS = 60  # Of a piece, in a note.


class TTSModel(AudioLM):
    """A text-to-speech model."""

    task = "speech"
    makes = "speech"
    pipeline_tag = "text-to-speech"

    def __init__(
        self,
        codec: Codec,
        conditioner: Conditioner,
        lm: LanguageModel,
        window: int,
        sampling: Sampling,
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

    def symbols(
        self, texts: Sequence[str], cache: Path | None = None, lexicon: LexiconSource | None = None
    ) -> Sequence[str]:
        """Texts as the model reads them. `lexicon`, a file or a dict, adds to the voice's own and overrides it."""
        speaking = self.speaking
        entries = merge_lexicons(speaking.lexicon, read_lexicon(lexicon))
        return to_symbols(texts, speaking.language, speaking.phonemes, cache, entries, speaking.phoneme_rules)

    def generate(self, text: str | Sequence[str] = "", **options: Any) -> np.ndarray | list[np.ndarray]:
        """Mono float32 speech at `sample_rate`: [samples] for one text, and a list of those for a list.

        Takes the options of `generate_pieces`.
        """
        clips = []
        for pieces in self._pieces_by_text(text, options):
            clips.append(np.concatenate([chunk.samples for chunk in self._to_chunks(pieces)]))
        return clips[0] if isinstance(text, str) else clips

    def generate_tokens(self, text: str | Sequence[str], **options: Any) -> Tensor | list[Tensor]:
        """Codec tokens, [K, T], for one text or for each of a list."""
        tokens = [torch.cat(pieces, 1) for pieces in self._pieces_by_text(text, options)]
        return tokens[0] if isinstance(text, str) else tokens

    def stream(self, text: str = "", **options: Any) -> Iterator[Chunk]:
        pieces = self.generate_pieces(one_text(text), **options)
        return self._to_chunks(tokens for _, tokens in pieces)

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
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        guidance: float | None = None,
        seed: int | None = None,
        **unknown: Any,
    ) -> Script:
        """The tokens of each piece that a text is spoken in, with the text's index. `duration` caps each text's length.

        With a prompt, every piece carries on from that recording, whose audio is left out of the result.
        """
        refuse_unknown(unknown, TTSModel.generate_pieces, self.option_names())
        self._check_speed(speed)
        scripts = self._checked_symbols(texts, lexicon)
        sampling = self._sampling(temperature=temperature, top_k=top_k, top_p=top_p, guidance=guidance)
        max_frames = sys.maxsize if duration is None else self.frames(duration)
        cap = DurationCap(max_frames, pause_frames=math.ceil(PAUSE_SECONDS * self.codec.frame_rate))
        voice_prompt = self._read_voice_prompt(prompt_audio, prompt_text, lexicon)

        if speaker is not None:
            labels = {**(labels or {}), "speaker": speaker}
        voice = self._choose_voice(self._known_labels(labels or {}), has_recording=bool(voice_prompt.symbols))

        plan = self._plan(scripts, voice, speed, voice_prompt)
        decided = (plan, voice_prompt.tokens, sampling, self._generator(seed), cap)
        return Script(*decided, spoken=self._speak(*decided))

    def take(self, text: str, **options: Any) -> SpeechTake:
        script = self.generate_pieces(one_text(text), **options)
        key = object() if script.prefix.shape[1] else script.sampling
        pause_samples = round(PAUSE_SECONDS * self.sample_rate)
        return SpeechTake(key, script=script, codec=self.codec, pause_samples=pause_samples)

    def perform(self, takes: Sequence[Take]) -> Round:
        """One piece of each."""
        rows = cast(Sequence[SpeechTake], takes)
        script = rows[0].script
        prompts = [row.piece.prompt for row in rows]
        spoken = self._decode(prompts, script.prefix, script.sampling, [row.generator() for row in rows])
        for take, prompt, tokens in zip(rows, prompts, spoken, strict=True):
            self._note_if_unended(prompt, script.prefix, tokens)
            yield take, self._end_piece(take, tokens)

    def _end_piece(self, take: SpeechTake, tokens: Tensor) -> np.ndarray:
        return take.rest_of_piece(tokens)

    def sample_previews(self, prompts: Sequence[Prompt], duration: float | None, seed: int) -> list[Tensor]:
        timed = [self._at_usual_pace(prompt) for prompt in prompts]
        return self._decode(timed, self._no_tokens(), self.sampling, self._generator(seed))

    @torch.no_grad()
    def alignment(self, prompt: Prompt, tokens: Tensor) -> Tensor:
        """[S, T]: how each frame of [K, T] tokens attends to the text, in the head that does so most sharply."""
        return sharpest_attention(self.lm, tokens, self.context([self._at_usual_pace(prompt)]))

    @classmethod
    def option_names(cls) -> list[str]:
        return options_of(cls.generate_pieces)

    def description_entries(self) -> dict[str, Any]:
        return {"speaking": asdict(self.speaking)}

    @classmethod
    def arguments_from(cls, description: Mapping[str, Any]) -> dict[str, Any] | None:
        if not description.get("speaking"):
            return None
        return {"speaking": SpeechProfile.from_dict(description["speaking"])}

    # From a request to a plan.

    def _check_speed(self, speed: float) -> None:
        if not 0.25 <= speed <= 4:
            raise UserError(f"speed must be from 0.25 to 4, not {speed}.")
        if not 0.8 <= speed <= 1.25:
            console.warn(f"at speed {speed:g} the model may drop or repeat words. It does best from 0.85 to 1.15.")

    def _checked_symbols(self, texts: Sequence[str], lexicon: LexiconSource | None = None) -> list[str]:
        added = read_lexicon(lexicon)
        entries = merge_lexicons(self.speaking.lexicon, added)
        scripts = self.symbols([self._readable(text, entries) for text in texts], lexicon=added)
        for text, script in zip(texts, scripts, strict=True):
            if not any(character.isalnum() for character in script):
                raise NothingToSay(f"There is nothing to say in {text!r}. Give a text with at least one word.")
        unseen = self._unseen(scripts)
        if unseen:
            console.warn(f"the model never saw these symbols, and may stumble on them: {listing(map(repr, unseen))}.")
        return list(scripts)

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

    def _unseen(self, scripts: Sequence[str]) -> list[str]:
        return self.tokenizer.unseen("".join(scripts))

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
        self, scripts: list[str], labels: dict[str, str], speed: float, voice_prompt: VoicePrompt
    ) -> list[TextChunk]:
        """Split each text's symbols into pieces of a length that training saw, and give each its frames."""
        longest = self.speaking.longest
        max_symbols = max(longest - len(voice_prompt.symbols), longest // 2, 1)
        if voice_prompt.symbols:  # The recording sets the pace.
            recorded = Prompt(voice_prompt.symbols.removesuffix(" "), labels)
            speed *= self._usual_frames(recorded) / voice_prompt.frames

        plan = []
        for text_index, script in enumerate(scripts):
            for symbols in split_text(script, max_symbols):
                frames = math.ceil(self._usual_frames(Prompt(symbols, labels)) / speed)
                prompt = Prompt(voice_prompt.symbols + symbols, labels, voice_prompt.frames + frames)
                plan.append(TextChunk(text_index, prompt))
        return plan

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
            for pieces in self._batches(plan):
                rows = self._decode([piece.prompt for piece in pieces], prefix, sampling, generator)
                advance(len(pieces))
                for piece, tokens in zip(pieces, rows, strict=True):
                    self._note_if_unended(piece.prompt, prefix, tokens)
                    trimmed = cap.trim(piece.text_index, tokens)
                    if trimmed is not None:
                        yield piece.text_index, trimmed

    def _batches(self, plan: list[TextChunk]) -> Iterator[list[TextChunk]]:
        for start in range(0, len(plan), PIECES_AT_ONCE):
            yield plan[start : start + PIECES_AT_ONCE]

    def _decode(self, prompts: list[Prompt], prefix: Tensor, sampling: Sampling, generator: Generators) -> list[Tensor]:
        """[K, T] tokens for each prompt, which carry on from the [K, P] prefix."""
        planned = [prompt.frames - prefix.shape[1] for prompt in prompts]
        max_frames = [self._max_frames(frames) for frames in planned]
        # With progress positions, an end long before the plan's has always left words out.
        earliest_end = EARLIEST_END if self.lm.config.progress else 0
        min_frames = torch.tensor([earliest_end * frames for frames in planned], device=self.device)

        prefixes = prefix.expand(len(prompts), -1, -1)
        context = self.context(prompts)
        rows = continue_tokens(
            self.lm, prefixes, max(max_frames), context, sampling, generator, min_frames=min_frames, fast=self.fast
        )
        unpadded = [row[:, row[0] != self.lm.padding_token] for row in rows]
        return [row[:, :limit] for row, limit in zip(unpadded, max_frames, strict=True)]

    def _max_frames(self, planned: int) -> int:
        """The most frames that a piece may take. Without an end token, it takes exactly those planned."""
        if not self.lm.end_token:
            return planned
        return round(LATEST_END * planned + self.codec.frame_rate)

    def _note_if_unended(self, prompt: Prompt, prefix: Tensor, tokens: Tensor) -> None:
        frames = tokens.shape[1]
        if self.lm.end_token and frames == self._max_frames(prompt.frames - prefix.shape[1]):
            ending = prompt.text[-QUOTED_SYMBOLS:]
            seconds = frames / self.codec.frame_rate
            console.warn(f"{ending!r} reached its length cap of {seconds:.1f} s without ending. Try another seed.")

    # From pieces to whole texts.

    def _pieces_by_text(self, text: str | Sequence[str], options: dict[str, Any]) -> list[list[Tensor]]:
        by_text = defaultdict(list)
        for text_index, tokens in self.generate_pieces(texts_of(text), **options):
            by_text[text_index].append(tokens)
        return list(by_text.values())

    def _to_chunks(self, pieces: Iterable[Tensor]) -> Iterator[Chunk]:
        pause_samples = 0
        for tokens in pieces:
            yield Chunk(np.pad(self.to_audio(tokens), (pause_samples, 0)), tokens)
            pause_samples = round(PAUSE_SECONDS * self.sample_rate)
