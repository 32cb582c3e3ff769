"""The text-to-music family. It trains on crops of any part of a clip, and generates for as long as is asked."""

from __future__ import annotations

import heapq
import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor

from audiotrain.audio.recording import tempo_tags_of
from audiotrain.audio.tags import TempoTags
from audiotrain.codec import chroma
from audiotrain.codec.base import Codec
from audiotrain.corpus.clip import CAPTION_TAGS, Clip
from audiotrain.corpus.clip_table import count_captioned, disk_cached, disk_cached_texts, texts_of
from audiotrain.data.review import long_captions
from audiotrain.models import loops
from audiotrain.models.base import AudioLM
from audiotrain.models.beat_grid import BEAT, grid_at, has_beat_grid
from audiotrain.models.edit_timing import bars_of_edit, beats_of_edit
from audiotrain.models.generation import DecodedFrames, GenerationOptions, MusicRequest
from audiotrain.models.inpainting import Edit, EditRequest, infilled
from audiotrain.models.loops import Loop, LoopRequest
from audiotrain.models.melody import arpeggio, melody_of
from audiotrain.models.timing import PromptAudio, Tempo, Timing
from audiotrain.nn.conditioners import Conditioner, Prompt
from audiotrain.nn.context import Context
from audiotrain.nn.decoding import Generators, Sampling, next_frames
from audiotrain.nn.lm import LanguageModel
from audiotrain.text.captions import caption, is_tempo, without_time
from audiotrain.utils import console, registry
from audiotrain.utils.cache_store import cache_folder
from audiotrain.utils.console import count
from audiotrain.utils.errors import UserError, listing
from audiotrain.utils.files import StrPath

if TYPE_CHECKING:
    from audiotrain.config.settings import Config

DEFAULT_CAPTION = "my music"
CAPTIONS_TOKENIZED = 2000  # At the start of training, to count those that are cut.
TRACKED_SECONDS = 30  # Of the end of a prompt, to find its beat.
HELD_SECONDS = 0.5  # A held note flickers between a few tokens, so all that are this recent count as holding it.


class MusicModel(AudioLM):
    """A text-to-music model."""

    family = "music"
    configured_as = "music"
    solvers = "solver=musicgen or solver=musicgen/mini"
    makes = "music"
    default_label = "artist"
    finetuning_adds_labels = False  # transformers' MusicGen has no learned labels, so the result could not be exported.

    # Building, adapting and reading text

    @classmethod
    def default_caption_for(cls, config: Config, clips: Sequence[Clip]) -> str:
        # MusicGen's melody models have no form without a text encoder.
        needs_text = config.conditioners.melody.use and config.conditioners.description.model == "t5"
        return _default_caption(config, clips, otherwise=DEFAULT_CAPTION if needs_text else "")

    @classmethod
    def training_texts(cls, config: Config, clips: Sequence[Clip]) -> Sequence[str]:
        return _captions_of(clips, cls.default_caption_for(config, clips))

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
        model = cls(codec, conditioner, lm, window=1, sampling=Sampling())
        if conditioner.text is not None:
            model.default_caption = cls.default_caption_for(config, clips)
        return model

    def fixed_settings(self) -> dict[str, Any]:
        return {"speech.phonemes": False, "speech.end_token": self.lm.end_token}

    def adapt_to_text(self, config: Config, clips: Sequence[Clip]) -> list[str]:
        if not self.conditioner.text_readers():
            has_captions = any(self.training_texts(config, clips))
            return ["not used: the captions, because it has no text encoder"] if has_captions else []
        if config.init_from:
            # Without a caption a clip would train only the null condition, which guidance steers away from.
            self.default_caption = _default_caption(config, clips, self.default_caption or DEFAULT_CAPTION)
        return self._grow_vocabulary(self.texts_as_read(clips, cache_folder(config.cache.path)))

    def texts_as_read(self, clips: Sequence[Clip], cache: Path) -> Sequence[str]:
        return _captions_of(clips, self.default_caption)

    def text_summary(self, clips: Sequence[Clip]) -> str | None:
        encoder = self.conditioner.text
        if encoder is None:
            return None
        kind = registry.display_name(registry.kind_of("text_encoder", encoder.built_class))
        encoder_name = getattr(encoder, "name", f"the {'built-in' if kind == 'builtin' else kind} text encoder")
        captioned = count_captioned(clips)
        if self.default_caption:
            default = f'the caption "{self.default_caption}" (datasource.default_caption)'
            if not captioned:
                return f"{default} on every clip, through {encoder_name}"
            encoder_name += f"; {default} on the rest"

        sources = ["captions"] if any(texts_of(clips)) else []
        tags = _caption_tags_in(clips)
        if tags:
            sources.append(f"tags ({', '.join(tags)})")
        kinds = " and ".join(sources) or "captions"
        line = f"{kinds} on {captioned:,} of {count(len(clips), 'clip')}, through {encoder_name}"

        limit = encoder.max_tokens or math.inf
        cut = sum(len(encoder.tokenizer.encode(text)) > limit for text in _longest_captions(clips))
        at_least = "at least " if cut == CAPTIONS_TOKENIZED else ""
        return f"{line}; {at_least}{count(cut, 'caption')} cut at {limit} tokens" if cut else line

    # Generating

    def check_options(
        self,
        *,
        duration: float | None = None,
        conditions: Mapping[str, Any] | None = None,
        melody: StrPath | None = None,
        prompt_audio: StrPath | None = None,
        bpm: float | None = None,
        bars: int | None = None,
        meter: str | int | None = None,
        loop: bool = False,
        chords: str | None = None,
        input: StrPath | None = None,
        inpaint: str | tuple[float, float] | None = None,
        vary: float | None = None,
        **common: Any,
    ) -> GenerationOptions:
        """Music's own options, beside those of `AudioLM.check_options`:

        - `duration`: in seconds. By default that of the shortest condition, or else the model's window.
        - `melody=PATH` is `conditions={"melody": PATH}`.
        - `prompt_audio`: a recording whose end is continued, on its own beat. It is not part of the result.
        - `bpm`, `meter`: the beat grid, which starts on a downbeat. By default the text's, if it states a tempo.
        - `bars`: the length, in place of `duration`. It is exact to the sample.
        - `loop`: the end leads into the start. With `input`, the recording is a loop and keeps its seam.
        - `chords`: a progression such as "Am F C G", for a model that follows a melody.
        - `input`: a recording to change, for a masked model. The result has its length, sample rate and channels.
        - `inpaint`: the seconds of `input` to make anew, such as "4-6" or (4, 6).
        - `vary`: from 0 to 1, how far the result is from `input`, or only from the span that `inpaint` gives.
        """
        if melody is not None:
            if "melody" not in self.option_names():
                raise UserError("--melody needs a model from solver=musicgen/melody or conditioners.melody.use=true.")
            conditions = {**(conditions or {}), "melody": melody}
        options = super().check_options(conditions=conditions, **common)
        timing = Timing.checked(bpm, bars, meter, chords, loop, duration)
        if any(option is not None for option in (input, inpaint, vary)):
            if duration or timing.bars or prompt_audio:
                raise UserError("--input keeps its length, so leave out --duration, --bars and --prompt-audio.")
            return self._editing(options, timing, Edit.checked(self, input, inpaint, vary, timing.loop))
        self._check_timing(timing, options)
        options = replace(options, frames=self._frames_to_generate(duration, options.feature_frames), timing=timing)
        return options if prompt_audio is None else self._continuing(options, prompt_audio)

    def option_names(self) -> list[str]:
        has_melody = bool(melody_of(self.conditioner))
        is_taken = {"melody": "melody" in self.conditioner.sources, "chords": has_melody}
        is_taken |= dict.fromkeys(("bpm", "bars", "meter"), has_beat_grid(self.conditioner) or has_melody)
        is_taken |= dict.fromkeys(("input", "inpaint", "vary"), self.lm.can_infill)
        return [name for name in self.family_options() if is_taken.get(name, True)]

    def make_request(self, text: str, options: GenerationOptions, seed: int) -> MusicRequest:
        if options.edit:
            text = self._text_to_play(text, sets_tempo=has_beat_grid(self.conditioner))
            return EditRequest(
                self, Prompt(text, options.labels, features=options.features), options, seed, options.edit
            )
        timing = options.timing
        keeps_time = has_beat_grid(self.conditioner) and BEAT not in options.features
        tempo = None
        if timing.prompt and keeps_time:
            prefix_times = np.arange(-options.prefix.shape[1], 0) / self.codec.frame_rate
            tempo, grid = timing.tempo_after_prompt(text, prefix_times)
            options = replace(options, lead_in={BEAT: grid})
        elif keeps_time or timing.chords:
            tempo = timing.tempo_for(text)
        text = self._text_to_play(text, sets_tempo=bool(tempo))

        bars = timing.bars_for(tempo, options.frames / self.codec.frame_rate) if tempo else None
        length = self._samples_in_bars(tempo, bars, options) if tempo and bars else options.frames * self.codec.hop
        loop = self._loop(length, tempo, options) if timing.loop else None
        options = replace(options, frames=math.ceil((loop.samples_needed if loop else length) / self.codec.hop))
        features = dict(options.features)
        if tempo and keeps_time:
            frames = np.arange(options.frames + self.window + self.lm.delay_pattern.max_delay)
            features[BEAT] = tempo.grid(frames / self.codec.frame_rate)
        if tempo and timing.chords:
            steps = np.arange(chroma.steps_in((options.frames + self.window) / self.codec.frame_rate))
            features["melody"] = arpeggio(timing.chords, tempo.bars_at(steps / chroma.STEPS_PER_SECOND))

        prompt = Prompt(text, options.labels, features=features)
        request: MusicRequest
        if loop:
            request = LoopRequest(self, prompt, options, seed, loop)
        else:
            request = MusicRequest(self, prompt, options, seed, length)
        if tempo:
            if bars and not tempo.starts_on_downbeat:
                beat = 1 + tempo.first_beat % tempo.meter.quarters
                console.warn(f"the prompt ends inside a bar, so the new audio starts at beat {beat:.1f} of a bar.")
                bars = None  # Tags with whole bars would say that the file starts on a downbeat.
            request.tags = TempoTags(tempo.bpm, tempo.meter, bars, timing.loop)
        elif loop:
            request.tags = TempoTags(None, loop=True)
        return request

    def preview_request(
        self, prompt: Prompt, duration: float | None, options: GenerationOptions, seed: int
    ) -> MusicRequest:
        return MusicRequest(self, prompt, replace(options, frames=self.frames(duration)), seed)

    def decode_batch(
        self, prompts: Sequence[Prompt], options: GenerationOptions, generator: Generators
    ) -> Iterator[DecodedFrames]:
        """One frame at a time. Past the trained window, each stretch continues the second half of the last."""
        rows = len(prompts)
        lengths = [options.frames] * rows
        empty = self._no_tokens().expand(rows, -1, -1)
        recent_frames: deque[Tensor] = deque(maxlen=self.window // 2)
        if options.prefix.shape[1]:
            recent_frames.extend(options.prefix.expand(rows, -1, -1).split(1, 2))

        sampling = options.sampling
        readers = [reader for name, reader in self.feature_readers().items() if name in prompts[0].features]
        if not any(reader.sets_notes for reader in readers):
            sampling = replace(sampling, held_frames=round(HELD_SECONDS * self.codec.frame_rate))
        lead_in = self._lead_in(prompts, options)
        fixed_context = None if readers else self.context(prompts)

        def context_from(frame: int) -> Context | None:
            return self.context(self._windowed(prompts, frame, self.window, lead_in)) if readers else fixed_context

        if options.edit:
            for tokens in infilled(self, options.edit, context_from, sampling, generator):
                yield DecodedFrames(tokens, lengths)
            return

        done = 0
        while done < options.frames:
            prefix = torch.cat([empty, *recent_frames], 2)
            stretch = min(options.frames - done, self.window - len(recent_frames))
            context = context_from(done - len(recent_frames))
            for frame in next_frames(self.lm, prefix, stretch, context, sampling, generator):
                recent_frames.append(frame)
                yield DecodedFrames(frame, lengths)
            done += stretch

    def _check_timing(self, timing: Timing, options: GenerationOptions) -> None:
        if timing.chords:
            if not melody_of(self.conditioner):
                raise UserError("--chords needs a model that was trained with conditioners.melody.use=true.")
            if "melody" in options.features:
                raise UserError("--chords and --melody both say which notes to play. Give only one of them.")
        elif timing.needs_tempo and not has_beat_grid(self.conditioner):
            raise UserError(
                "--bpm, --bars and --meter need a model with a beat grid, and this model has none. It gets one from "
                "training or fine-tuning (init_from) on music with a clear beat."
            )
        if timing.needs_tempo and BEAT in options.features:
            raise UserError(f"The condition {BEAT} sets the time, so leave out --bpm, --bars, --meter and --chords.")

    def _continuing(self, options: GenerationOptions, path: StrPath) -> GenerationOptions:
        """The options with the end of a recording as their prefix, and with what is needed to find its beat."""
        samples = self._end_of_recording(path, max(self.window, self.frames(TRACKED_SECONDS)))
        prefix = self.to_tokens(samples[..., -self.window * self.codec.hop :])
        if not has_beat_grid(self.conditioner):
            return replace(options, prefix=prefix)
        tags = tempo_tags_of(Path(path).expanduser())
        if not is_tempo(tags.bpm):
            tags = TempoTags(None)
        timing = replace(options.timing, prompt=PromptAudio(samples, self.sample_rate, tags))
        return replace(options, prefix=prefix, timing=timing)

    def _editing(self, options: GenerationOptions, timing: Timing, edit: Edit) -> GenerationOptions:
        """The options with a recording to change, and with features that follow its beats from its start."""
        self._check_timing(timing, options)
        self._frames_to_generate(edit.recording.seconds, options.feature_frames)
        features = dict(options.features)
        keeps_time = has_beat_grid(self.conditioner) and BEAT not in features
        if keeps_time or timing.chords:
            beats = beats_of_edit(edit, timing)
            frames = edit.frames.stop + self.window + self.lm.delay_pattern.max_delay
            if keeps_time:
                features[BEAT] = grid_at(beats, np.arange(frames) / self.codec.frame_rate)
            if timing.chords:
                steps = np.arange(chroma.steps_in(frames / self.codec.frame_rate))
                bars = bars_of_edit(edit, beats, steps / chroma.STEPS_PER_SECOND)
                features["melody"] = arpeggio(timing.chords, bars)
        return replace(options, frames=len(edit.frames), features=features, edit=edit)

    def _samples_in_bars(self, tempo: Tempo, bars: int, options: GenerationOptions) -> int:
        seconds = bars * tempo.bar_seconds
        self.frames(seconds, f"The length of {count(bars, 'bar')}")
        self._frames_to_generate(seconds, options.feature_frames)
        asked = options.timing.seconds
        if asked and not math.isclose(asked, seconds, abs_tol=0.01):
            console.warn(f"a loop needs whole bars, so it has {count(bars, 'bar')} and lasts {seconds:.2f} s.")
        return round(seconds * self.sample_rate)

    def _loop(self, length: int, tempo: Tempo | None, options: GenerationOptions) -> Loop:
        if length > loops.LONGEST_SECONDS * self.sample_rate:
            raise UserError(f"A loop lasts at most {loops.LONGEST_SECONDS} s. Ask for fewer bars or seconds.")
        bar = (tempo.bar_seconds if tempo else loops.FREE_BAR_SECONDS) * self.sample_rate
        is_start_fixed = options.features or options.timing.chords or options.prefix.shape[1]
        return Loop(length, bar, starts=1 if is_start_fixed else loops.STARTS)

    def _frames_to_generate(self, duration: float | None, feature_frames: Mapping[str, int]) -> int:
        frames = min(feature_frames.values(), default=self.window) if duration is None else self.frames(duration)
        for name, reader in self.feature_readers().items():
            available = feature_frames.get(name, frames)
            if available < frames and not reader.repeats:
                raise UserError(
                    f"The condition {name} has {available} frames, and a duration of {duration:g} s needs {frames}, at "
                    f"{self.codec.frame_rate:g} a second. Give a longer condition or a shorter duration."
                )
        return frames

    def _text_to_play(self, text: str, sets_tempo: bool) -> str:
        self._warn_of_unused_text(without_time(text) if sets_tempo else text)
        if text.strip() or not self.default_caption:
            return text
        console.warn_once(f"there is no text, so it plays what it was trained on as {self.default_caption!r}.")
        return self.default_caption

    def _warn_of_unused_text(self, text: str) -> None:
        encoder = self.conditioner.text
        if encoder is None:
            if text.strip(", ") and not self.conditioner.text_readers():
                console.warn("this model was trained without captions, so the text has no effect.")
            return
        unseen = encoder.tokenizer.unseen(text)
        if unseen:
            console.warn(f"these words are new to the model and will not steer it: {listing(unseen)}.")
        if encoder.max_tokens and len(encoder.tokenizer.encode(text)) > encoder.max_tokens:
            console.warn(f"only the first {encoder.max_tokens} tokens of the text are used.")


def _default_caption(config: Config, clips: Sequence[Clip], otherwise: str) -> str:
    given = config.datasource.default_caption
    if given == "none" or count_captioned(clips) == len(clips):
        return ""
    return given or otherwise


@disk_cached_texts
def _captions_of(clips: Sequence[Clip], default: str) -> Iterator[str]:
    return (caption(clip.text_or(default), clip.tags) for clip in clips)


@disk_cached
def _caption_tags_in(clips: Sequence[Clip]) -> list[str]:
    present = {name for clip in clips for name in clip.tags}
    return [name for name in CAPTION_TAGS if name in present]


@disk_cached
def _longest_captions(clips: Sequence[Clip]) -> list[str]:
    return heapq.nlargest(CAPTIONS_TOKENIZED, (text for _, text in long_captions(clips)), key=len)
