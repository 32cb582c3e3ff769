"""The text-to-speech family that finds its own alignment. It trains on whole clips, and learns an end token."""

from __future__ import annotations

import math
import re
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from itertools import pairwise
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast

import torch
from torch import Tensor

from audiotrain.codec.base import Codec
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.clip_table import Corpus, texts_of
from audiotrain.data import review
from audiotrain.models.base import AudioLM
from audiotrain.models.generation import DecodedFrames, GenerationOptions, SpeechRequest, TextChunk, count_letters
from audiotrain.models.losses import CTC, Loss
from audiotrain.models.pace import ANYONE, SpeechProfile
from audiotrain.nn.attention import CrossAttention
from audiotrain.nn.conditioners import Conditioner, Prompt
from audiotrain.nn.decoding import Generators, Sampling, continue_tokens
from audiotrain.nn.lm import LanguageModel
from audiotrain.text.directions import PLAIN, DirectedText
from audiotrain.text.documents import SENTENCE_PAUSE, Sentence, split_document
from audiotrain.text.language import foreign_letters, foreign_passages
from audiotrain.text.lexicon import LexiconSource, layered, merge_lexicons, read_lexicon
from audiotrain.text.phonemes import RULES, TONE_RULES, is_ipa, unreadable_words, why_unreadable
from audiotrain.text.tokenizers import CharacterTokenizer
from audiotrain.text.transcripts import split_text, to_symbols, words_without_phonemes
from audiotrain.utils import console
from audiotrain.utils.cache_store import cache_folder
from audiotrain.utils.console import count
from audiotrain.utils.errors import UserError, listing
from audiotrain.utils.files import StrPath

if TYPE_CHECKING:
    from audiotrain.config.settings import Config

EARLIEST_END = 0.8  # Of the planned length.
LATEST_END = 1.5  # Of the planned length, with a second on top.
QUOTED_SYMBOLS = 60  # Of a chunk, in a warning.
ELLIPSIS_PAUSE = 0.55
ENDS_IN_ELLIPSIS = re.compile(r"""\.\.\.["')]*$""")
MAX_PAUSES = 600  # The seconds that one text may pause for in all. Unlike a document, it is held in memory.


class NothingToSay(UserError):
    """A text has no word, or none that the voice has sounds for."""


class TTSModel(AudioLM):
    """A text-to-speech model."""

    family = "speech"
    configured_as = "speech"
    solvers = "solver=tts or solver=tts/mini"
    makes = "speech"
    default_label = "speaker"
    rows_at_once = 16
    reliable_speeds: ClassVar[tuple[float, float]] = (0.8, 1.25)
    request_class: ClassVar[type[SpeechRequest]] = SpeechRequest
    joins_sentences: ClassVar[bool] = True  # Whether a chunk holds as many of a paragraph's sentences as fit.
    own_silence: ClassVar[float] = 0.0  # The seconds that the model is known to leave between two chunks.

    def __init__(self, *args: Any, speaking: SpeechProfile, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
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
    def training_texts(cls, config: Config, clips: Sequence[Clip]) -> Sequence[str]:
        return review.transcript_symbols(config, clips, cls.family)

    @classmethod
    def lm_options(cls, config: Config, codec: Codec, conditioner: Conditioner) -> dict[str, Any]:
        return {"end_token": config.speech.end_token, "ctc_symbols": _ctc_symbols(config, conditioner)}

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
        language = review.language_for(config, clips)
        speaking = SpeechProfile.measure(clips, texts, language, review.reads_phonemes(config, clips, cls.family))
        speaking = replace(speaking, lexicon=read_lexicon(config.speech.lexicon))
        return cls(codec, conditioner, lm, window=1, sampling=Sampling(), speaking=speaking)

    def fixed_settings(self) -> dict[str, Any]:
        return {"speech.phonemes": self.speaking.phonemes, "speech.end_token": self.lm.end_token}

    def adapt_to_text(self, config: Config, clips: Sequence[Clip]) -> list[str]:
        if config.datasource.default_caption and self.takes_labels:
            raise UserError(
                f"datasource.default_caption describes a voice for Parler-TTS, and {config.init_from} is not one."
            )
        old = self.speaking
        language = review.language_for(config, clips, otherwise=old.language)
        lexicon = merge_lexicons(old.lexicon, read_lexicon(config.speech.lexicon))
        changes = review.check_transcripts(config, clips, language, old.phonemes, lexicon)
        if language != old.language:
            changes.append(f"the language changes from {old.language} to {language}")
        self.speaking = replace(old, language=language, lexicon=lexicon, phoneme_rules=RULES)

        texts = self.texts_as_read(clips, cache_folder(config.cache.path))
        new = SpeechProfile.measure(clips, texts, language, old.phonemes)
        # The new speakers come first, so that the commonest of them is the default speaker.
        earlier_paces = {speaker: pace for speaker, pace in old.paces.items() if speaker not in new.paces}
        self.speaking = replace(self.speaking, paces=new.paces | earlier_paces, longest=max(old.longest, new.longest))
        changes += self._grow_vocabulary(texts)

        before, after = self.lm.ctc_symbols, _ctc_symbols(config, self.conditioner)
        if after != before:
            self.lm.resize_ctc(after)
            if not after:
                change = "then removed"
            elif before:
                change = "grown"
            else:
                change = "new"
            changes.append(f"{change}: the head for speech.ctc_weight={config.speech.ctc_weight:g}")
        return changes

    def refresh_text(self, config: Config) -> list[str]:
        old = self.speaking.lexicon
        # The entries that came with a base model are in no file.
        new = merge_lexicons(old if config.init_from else {}, read_lexicon(config.speech.lexicon))
        self.speaking = replace(self.speaking, lexicon=new)
        changed = [written for written in old | new if old.get(written) != new.get(written)]
        return [f"lexicon: {listing(changed)}"] if changed else []

    # Text

    def symbols(
        self, texts: Sequence[str], cache: Path | None = None, lexicon: LexiconSource | None = None
    ) -> Sequence[str]:
        """Texts as the model reads them. `lexicon`, a file or a dict, adds to the voice's own and overrides it."""
        speaking = self.speaking
        entries = layered(speaking.lexicon, lexicon)
        rules = speaking.phoneme_rules
        return to_symbols(texts, speaking.language, speaking.phonemes, cache, entries, rules, is_spoken=True)

    def texts_as_read(self, clips: Sequence[Clip], cache: Path) -> Sequence[str]:
        speaking = self.speaking
        if speaking.phonemes:  # A resumed run keeps the transcripts of its own rules.
            return to_symbols(texts_of(clips), speaking.language, True, cache, speaking.lexicon, speaking.phoneme_rules)
        return self.symbols(texts_of(clips), cache)

    def transcript(self, text: str, cache: Path | None = None) -> str:
        return self.symbols([text], cache)[0]

    def text_to_type(self, prompt: Prompt, clip: Clip | None) -> str:
        return clip.text if clip else prompt.text or "TEXT"  # As written, and not as the model's symbols.

    def text_summary(self, clips: Sequence[Clip]) -> str | None:
        line = f"transcripts in language {self.speaking.language}"
        if hasattr(self.tokenizer, "symbols"):  # A custom text encoder's tokenizer need not list them.
            unit = "phoneme symbol" if self.speaking.phonemes else "character"
            line += f", in a vocabulary of {count(len(self.tokenizer.symbols), unit)}"
        if self.speaking.lexicon:
            line += f", with a lexicon of {count(len(self.speaking.lexicon), 'word')}"
        return line

    # Training

    def batch_options(self, config: Config, corpus: Corpus, clips: Sequence[Clip]) -> dict[str, Any]:
        transcripts = self.texts_as_read(clips, cache_folder(config.cache.path))
        return {"transcripts": transcripts, "with_transcript_ids": True}

    def default_losses(self, config: Config) -> dict[str, tuple[Loss, float]]:
        losses = super().default_losses(config)
        if self.lm.ctc_symbols:
            losses["ctc"] = (CTC(), config.speech.ctc_weight)
        return losses

    @torch.no_grad()
    def attention_map(self, prompt: Prompt, tokens: Tensor) -> Tensor | None:
        """That of the sharpest head. A diagonal shows that the model has learnt to read."""
        context = self.context([self._at_usual_pace(prompt)])
        if context is None or self.conditioner.text is None or self.conditioner.text.place != "cross":
            return None
        maps: list[Tensor] = []

        def record(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            maps.append(layer.weights(*args, **kwargs)[0])

        with ExitStack() as hooks:
            for layer in self.lm.modules():
                if isinstance(layer, CrossAttention):
                    hooks.enter_context(layer.register_forward_pre_hook(record, with_kwargs=True))
            self.lm.teacher_forced_logits(tokens[None], context)
        if not maps:
            return None
        first = context.prefix_length + self.lm.delay_pattern.min_delay
        heads = torch.cat(maps)[:, first : first + tokens.shape[1]]  # [heads of all layers, T, S]
        # Sharp along both axes: a head that attends to one symbol throughout is not an alignment.
        return heads[(heads.amax(2).mean(1) * heads.amax(1).mean(1)).argmax()].T

    # Generating

    def check_options(
        self,
        *,
        speaker: str | None = None,
        speed: float = 1.0,
        lexicon: LexiconSource | None = None,
        prompt_audio: StrPath | None = None,
        prompt_text: str | None = None,
        duration: float | None = None,
        markup: bool = True,
        labels: Mapping[str, str] | None = None,
        **common: Any,
    ) -> GenerationOptions:
        """Speech's own options, beside those of `AudioLM.check_options`:

        - `duration` caps each text's length, in seconds.
        - `prompt_audio`, which says `prompt_text`, is continued by every chunk. It is not part of the result.
        - `conditions` start with each text, and speech that outlasts them goes on without them.
        - `markup=False` reads asterisks, brackets and tags in a text as they are written.
        """
        if speaker is not None:
            labels = {**(labels or {}), "speaker": speaker}
        options = super().check_options(labels=labels, **common)
        self._check_speed(speed)
        options = replace(options, speed=speed, lexicon=read_lexicon(lexicon), markup=markup)
        if duration is not None:
            options = replace(options, frames=self.frames(duration))
        if prompt_audio is not None or prompt_text is not None:
            options = self._with_recording(options, prompt_audio, prompt_text)
        return replace(options, labels=self._choose_voice(dict(options.labels), bool(options.prefix_symbols)))

    def make_request(self, text: str, options: GenerationOptions, seed: int) -> SpeechRequest:
        sentences = list(self._sentences(text, False, options))
        whole = [sentence.directed for sentence in sentences]
        if sum(direction.pause or 0 for directed in whole for _, direction in directed.runs()) > MAX_PAUSES:
            raise UserError(
                f"The text pauses for over {MAX_PAUSES} seconds in all. Split it, or read it as a document."
            )
        words = " ".join(directed.text for directed in whole)
        entries = {written: said for directed in whole for written, said in directed.lexicon.items()}
        with console.collect_warnings():  # Unlike a document, a text is refused whole. Its sentences give the notes.
            self._readable(replace(DirectedText.plain(words), lexicon=entries), options.lexicon)
        plan = self._plan(list(self._transcribe_lazily(sentences, options)), options, seed)
        request = self.request_class(self, plan, options, seed, size=max(count_letters(words), 1))
        if request.finished:
            raise _nothing_to_say(text)
        return request

    def take_document(self, document: str, is_markdown: bool, *, seed: int, **options: Any) -> SpeechRequest:
        """`take` for a text of any length. It is planned as it is read, and unreadable sentences are left out."""
        checked = self.check_options(**options)
        sentences = self._sentences(document, is_markdown, checked)
        plan = self._plan(self._transcribe_lazily(sentences, checked), checked, seed)
        request = self.request_class(self, plan, checked, seed, size=count_letters(document))
        if not request.size:
            raise NothingToSay("There is nothing to say. Give a document with at least one word.")
        if request.finished:
            raise NothingToSay("The voice can read none of the text. Use a voice of the text's language.")
        return request

    def preview_request(
        self, prompt: Prompt, duration: float | None, options: GenerationOptions, seed: int
    ) -> SpeechRequest:
        return SpeechRequest(self, [TextChunk(self._at_usual_pace(prompt))], options, seed, size=1)

    def decode_batch(
        self, prompts: Sequence[Prompt], options: GenerationOptions, generator: Generators
    ) -> Iterator[DecodedFrames]:
        """Whole rows at once, since a row's length is known only when it has ended."""
        prefix = options.prefix
        planned = [prompt.frames - prefix.shape[1] for prompt in prompts]
        max_frames = tuple(self._max_frames(frames) for frames in planned)
        # With progress positions, an end long before the plan's has always left words out.
        earliest_end = EARLIEST_END if self.lm.config.progress else 0
        min_frames = tuple(earliest_end * frames for frames in planned)
        sampling = replace(options.sampling, min_frames=min_frames, max_frames=max_frames)

        first = -prefix.shape[1]
        context = self.context(self._windowed(prompts, first, max(max_frames) - first, self._lead_in(prompts, options)))
        tokens = continue_tokens(
            self.lm, prefix.expand(len(prompts), -1, -1), max(max_frames), context, sampling, generator
        )
        lengths = (tokens[:, 0] != self.lm.padding_token).sum(1).tolist()
        yield DecodedFrames(tokens, list(map(min, lengths, max_frames)))

    def postprocess(self, chunk: TextChunk, tokens: Tensor) -> list[tuple[TextChunk, Tensor]]:
        """Apply the directions that act on a chunk's decoded [K, T] tokens, or its first ones. A pause may cut it."""
        return [(chunk, tokens)]

    def warn_if_unended(self, prompt: Prompt, options: GenerationOptions, tokens: Tensor) -> None:
        frames = tokens.shape[1]
        if self.lm.end_token and frames == self._max_frames(prompt.frames - options.prefix.shape[1]):
            ending = prompt.text[-QUOTED_SYMBOLS:]
            seconds = frames / self.codec.frame_rate
            console.warn(f"{ending!r} reached its length cap of {seconds:.1f} s without ending. Try another seed.")

    def _max_frames(self, planned: int) -> int:
        """The most frames that a chunk may take. Without an end token, it takes exactly those planned."""
        if not self.lm.end_token:
            return planned
        return round(LATEST_END * planned + self.codec.frame_rate)

    # From written text to symbols

    def _sentences(self, text: str, is_markdown: bool, options: GenerationOptions) -> Iterator[Sentence]:
        lexicon = layered(self.speaking.lexicon, options.lexicon)
        return split_document(text, self.speaking.language, is_markdown, lexicon, options.markup)

    def _transcribe(self, texts: Sequence[DirectedText], lexicon: Mapping[str, str]) -> list[DirectedText]:
        """The texts' symbols, each with the direction of its word."""
        entries = {written: said for text in texts for written, said in text.lexicon.items()}
        if not self.speaking.phonemes and any(said.startswith("/") for said in entries.values()):
            console.warn("this voice reads letters, so it reads the words in <phoneme> as they are written.")
            entries = {written: written[1:-1] if said.startswith("/") else said for written, said in entries.items()}
        convert = partial(self.symbols, lexicon=ChainMap(entries, dict(lexicon)))
        transcripts = convert([text.text for text in texts])
        unseen = self._unseen(transcripts)
        if unseen:
            console.warn(f"the model never saw these symbols, and may stumble on them: {listing(map(repr, unseen))}.")
        return [text.converted(symbols, convert) for text, symbols in zip(texts, transcripts, strict=True)]

    def _transcribe_lazily(
        self, sentences: Iterable[Sentence], options: GenerationOptions
    ) -> Iterator[tuple[Sentence, DirectedText]]:
        """Each sentence with its symbols. One line in a foreign script must not cost the hours of a book."""
        warnings: set[str] = set()
        for sentence in sentences:
            with console.distinct_warnings(warnings):
                try:
                    [symbols] = self._transcribe([self._readable(sentence.directed, options.lexicon)], options.lexicon)
                except NothingToSay as error:
                    console.warn(f"{sentence.text[:QUOTED_SYMBOLS]!r} is left out. {error}")
                    continue
            yield sentence, symbols

    def _readable(self, directed: DirectedText, added_lexicon: Mapping[str, str]) -> DirectedText:
        """The text without its words in scripts that the voice cannot read."""
        speaking = self.speaking
        text = directed.text
        if text.isascii() or is_ipa(text):
            return directed
        lexicon = layered(layered(speaking.lexicon, added_lexicon), directed.lexicon)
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
        if speaking.phonemes and speaking.phoneme_rules >= TONE_RULES:
            [words] = words_without_phonemes([text], speaking.language, lexicon)
            if words:
                raise NothingToSay(f"{why_unreadable(words, speaking.language)}.")
        return directed.rewritten(text)

    def _learnt_script(self, passage: str) -> bool:
        """Whether the voice can read a passage in another language's script, as one that was trained on it can."""
        speaking = self.speaking
        if speaking.phonemes:  # Before TONE_RULES, nothing stopped a Hindi voice from being trained as English.
            return speaking.phoneme_rules < TONE_RULES and not unreadable_words(passage, speaking.language)
        letters = set(foreign_letters(passage.lower(), speaking.language))
        return 2 * len(self._unseen(sorted(letters))) < len(letters)

    def _unseen(self, transcripts: Sequence[str]) -> list[str]:
        return self.tokenizer.unseen("".join(transcripts))

    # Checking options

    def _check_speed(self, speed: float) -> None:
        if not isinstance(speed, Real) or not 0.25 <= speed <= 4:
            raise UserError(f"speed must be a number from 0.25 to 4, not {speed!r}.")
        if not self.reliable_speeds[0] <= speed <= self.reliable_speeds[1]:
            console.warn(f"at speed {speed:g} the model may drop or repeat words. It does best from 0.85 to 1.15.")

    def _with_recording(self, options: GenerationOptions, path: StrPath | None, text: str | None) -> GenerationOptions:
        if path is None or text is None:
            raise UserError("A prompt needs both its recording and its words: --prompt-audio and --prompt-text.")
        samples = self._end_of_recording(path, self.window)
        if samples.shape[-1] == self.window * self.codec.hop:
            limit = self.window / self.codec.frame_rate
            raise UserError(f"{path} is over the {limit:g} s that the model can hold. Give a few seconds.")
        [symbols] = self._transcribe([self._readable(DirectedText.plain(text), options.lexicon)], options.lexicon)
        if not count_letters(symbols.text):
            raise _nothing_to_say(text)
        return replace(options, prefix=self.to_tokens(samples), prefix_symbols=f"{symbols.text} ")

    def _choose_voice(self, labels: dict[str, str], has_recording: bool) -> dict[str, str]:
        """The labels, with a speaker where nothing else says who speaks."""
        if "speaker" in labels or has_recording:
            return labels
        return labels | self._default_speaker()

    def _default_speaker(self) -> dict[str, str]:
        """The label of the commonest speaker, if the model has one."""
        commonest = next(iter(self.speaking.paces))
        if commonest not in self.speakers:
            return {}
        others = [name for name in self.speakers if name != commonest]
        if others:
            console.warn(f"no speaker was chosen, so {commonest} speaks. Others: {listing(others)}.")
        return {"speaker": commonest}

    # From symbols to a plan

    def _plan(
        self, sentences: Iterable[tuple[Sentence, DirectedText]], options: GenerationOptions, seed: int
    ) -> Iterator[TextChunk]:
        """The chunks for some sentences, each of which comes with its symbols."""
        sentences = ((sentence, symbols) for sentence, symbols in sentences if count_letters(symbols.text))
        longest = self.speaking.longest  # Chunks have a length that training saw.
        max_symbols = max(longest - len(options.prefix_symbols), longest // 2, 1)
        own_silence = self.own_silence / options.speed
        number = 0
        least_pause = 0.0
        start = 0  # The frame at which the next chunk is planned to begin.
        for group, symbols in _group_sentences(sentences, max_symbols if self.joins_sentences else 0):
            pause = group[0].pause
            written = tuple(sentence.text for sentence in group)
            chunks = self._chunks(symbols, max_symbols)
            for chunk in chunks:
                pause = max(pause, least_pause) if number else 0.0
                if chunk.first_pause is not None:
                    pause = max(chunk.first_pause - own_silence, 0) if number else chunk.first_pause
                prompt = self._prompt(chunk, options, (seed, number))
                if options.features:
                    start += math.ceil(pause * self.codec.frame_rate)
                    prompt = replace(prompt, features={name: row[start:] for name, row in options.features.items()})
                    start += self._planned_frames(prompt) - options.prefix.shape[1]
                yield TextChunk(prompt, pause, written, (symbols.last_pause or 0) if chunk is chunks[-1] else 0)
                least_pause = ELLIPSIS_PAUSE if ENDS_IN_ELLIPSIS.search(chunk.text) else 0.0
                number, pause, written = number + 1, SENTENCE_PAUSE, ()

    def _chunks(self, symbols: DirectedText, max_symbols: int) -> list[DirectedText]:
        """Split symbols into chunks. Only a chunk's edges have a known time, so each pause starts a chunk."""
        if {direction._replace(pause=None) for _, direction in symbols.runs()} != {PLAIN}:
            console.warn_once("only solver=tts/voice follows stress, rate, pitch and volume, so those are ignored.")
        pauses = [index for index, direction in enumerate(symbols.directions) if direction.pause and index]
        parts = (symbols.text[start:end].strip() for start, end in pairwise([0, *pauses, len(symbols.text)]))
        chunks = symbols.split(chunk for part in parts for chunk in split_text(part, max_symbols))
        return [chunk for chunk in chunks if count_letters(chunk.text)]

    def _prompt(self, chunk: DirectedText, options: GenerationOptions, seeds: tuple[int, int]) -> Prompt:
        """A chunk with its frames. `seeds` are the request's seed and the chunk's number."""
        speed = options.speed
        prefix_frames = options.prefix.shape[1]
        if prefix_frames:  # The recording sets the pace.
            recorded = Prompt(options.prefix_symbols.removesuffix(" "), options.labels)
            speed *= self._usual_frames(recorded) / prefix_frames
        frames = math.ceil(self._usual_frames(Prompt(chunk.text, options.labels)) / speed)
        return Prompt(options.prefix_symbols + chunk.text, options.labels, prefix_frames + frames)

    def _planned_frames(self, prompt: Prompt) -> int:
        return prompt.frames

    def _usual_frames(self, prompt: Prompt) -> float:
        speaker = prompt.labels.get("speaker", ANYONE)
        return self.speaking.seconds(prompt.text, speaker) * self.codec.frame_rate

    def _at_usual_pace(self, prompt: Prompt) -> Prompt:
        return replace(prompt, frames=math.ceil(self._usual_frames(prompt)))


def _nothing_to_say(text: str) -> NothingToSay:
    return NothingToSay(f"There is nothing to say in {text!r}. Give a text with at least one word.")


def _group_sentences(
    sentences: Iterable[tuple[Sentence, DirectedText]], max_symbols: int
) -> Iterator[tuple[list[Sentence], DirectedText]]:
    """Join the consecutive sentences of a paragraph, and their symbols, for as long as those fit in `max_symbols`."""
    group: list[Sentence] = []
    joined = DirectedText.plain("")
    for sentence, symbols in sentences:
        is_apart = sentence.pause > SENTENCE_PAUSE or symbols.first_pause is not None
        if group and (is_apart or len(joined.text) + 1 + len(symbols.text) > max_symbols):
            yield group, joined
            group = []
        if group:
            space = "" if group[-1].text.endswith(("。", "！", "？")) else " "
            symbols = DirectedText.of_runs([*joined.runs(), (space, PLAIN), *symbols.runs()])
        joined = symbols
        group.append(sentence)
    if group:
        yield group, joined


def _ctc_symbols(config: Config, conditioner: Conditioner) -> int:
    """How many symbols the CTC head must tell apart, or 0 for no head."""
    if not config.speech.ctc_weight or conditioner.text is None:
        return 0
    if not isinstance(conditioner.text.tokenizer, Sized):
        raise UserError("speech.ctc_weight needs the number of the text encoder's ids. Give its tokenizer a __len__.")
    return len(conditioner.text.tokenizer)
