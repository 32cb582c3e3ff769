"""Parler-TTS: speech in the voice that a description asks for. It is only ever fine-tuned, with `solver=tts`."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from audiotrain.config.inherited import TEXT_ENCODER
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.clip_table import Corpus, disk_cached
from audiotrain.tasks.speech import Speech
from audiotrain.utils.console import count
from audiotrain.utils.errors import UserError

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

    from audiotrain.config.settings import Settings
    from audiotrain.data.batches import BatchSource
    from audiotrain.models.described_voice import ParlerTTS
    from audiotrain.nn.conditioners.prompts import Prompt


class Parler(Speech["ParlerTTS"]):
    name = "parler"
    solvers = "solver=tts with init_from a Parler-TTS"
    learns_null_condition = False
    takes_labels = False  # It tells speakers apart by their descriptions.

    @property
    def configured_as(self) -> str:
        return Speech.name

    def fixed_settings(self, model: ParlerTTS) -> dict[str, Any]:
        return super().fixed_settings(model) | {TEXT_ENCODER: "transcript"}

    def adapt_to_text(self, settings: Settings, model: ParlerTTS, clips: Sequence[Clip]) -> list[str]:
        if settings.speech.ctc_weight or settings.conditioners.labels.names:
            raise UserError(
                f"{settings.init_from} is a Parler-TTS, which has no place for speech.ctc_weight or "
                "conditioners.labels.names. Leave them out, and put what you know of a voice in a description column."
            )
        longest = model.speaking.longest  # Two such pieces fit in its window.
        changes = super().adapt_to_text(settings, model, clips)
        model.speaking = replace(model.speaking, longest=longest)
        _describe_speakers(settings, model, clips)
        return changes

    def describe_text(self, model: ParlerTTS, clips: Sequence[Clip]) -> str | None:
        described = sum(sum(counts.values()) for counts in _descriptions_by_speaker(clips).values())
        line = f"transcripts, and descriptions on {described:,} of {count(len(clips), 'clip')}"
        if described == len(clips):
            return line
        return f"{line}; the rest have their speaker's commonest, or else {model.default_caption!r}"

    def batch_source(self, settings: Settings, model: ParlerTTS, corpus: Corpus, source: BatchSource) -> BatchSource:
        from audiotrain.data.described import DescribedSource

        return DescribedSource(**vars(source), descriptions=model.descriptions)

    def sample_pictures(self, model: ParlerTTS, prompt: Prompt, tokens: Tensor) -> dict[str, np.ndarray]:
        return {}  # Its cross-attention reads the description, so it shows no alignment.


def _describe_speakers(settings: Settings, model: ParlerTTS, clips: Sequence[Clip]) -> None:
    """Give the model a default description, and one for each speaker: the commonest that the data has."""
    by_speaker = {speaker: Counter(counts) for speaker, counts in _descriptions_by_speaker(clips).items()}
    given = settings.datasource.default_caption
    if given == "none":
        raise UserError("Parler-TTS needs a description for every clip. Give datasource.default_caption a sentence.")
    # One speaker's description would be false of the others.
    of_the_only_speaker = _commonest(*by_speaker.values()) if len(by_speaker) == 1 else ""
    model.default_caption = given or of_the_only_speaker or model.default_caption

    for speaker in by_speaker.keys() - {""}:
        # Parler-TTS's own speakers are told apart by their names too.
        name = f"This is {speaker}'s voice. " if len(by_speaker) > 1 else ""
        model.descriptions[speaker] = _commonest(by_speaker[speaker]) or name + model.default_caption
    model.descriptions = dict(sorted(model.descriptions.items()))


def _commonest(counts: Counter[str]) -> str:
    return max(counts, key=lambda description: counts[description], default="")


@disk_cached
def _descriptions_by_speaker(clips: Sequence[Clip]) -> dict[str, dict[str, int]]:
    """How often each speaker has each description."""
    from audiotrain.data.described import own_description

    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for clip in clips:
        description = own_description(clip)
        counts[clip.speaker].update([description] if description else [])
    return {speaker: dict(of_speaker) for speaker, of_speaker in counts.items()}
