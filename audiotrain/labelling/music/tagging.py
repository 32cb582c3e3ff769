"""Tags from a CLAP: of each kind, the one whose description is clearly nearest to the audio."""

from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import normalize

from audiotrain import audio
from audiotrain.corpus.clip import Clip
from audiotrain.labelling.music.scorer import CLAP_SECONDS, Scorer
from audiotrain.utils.errors import UserError

RATE = 48000
EXCERPTS = 6
SHARPNESS = 30  # About the scale that CLAP learns for its cosines.
SINGING = "a song with a person singing"


class Choice(NamedTuple):
    description: str  # Of a value, which takes the place of the braces.
    values: tuple[str, ...]
    min_probability: float = 0.5


CHOICES = {
    "genre": Choice("{} music", (
        "ambient", "blues", "classical", "country", "electronic", "folk", "funk", "hip hop", "jazz", "latin", "metal",
        "pop", "reggae", "rock", "soul",
    )),
    "instrument": Choice("music played on {}", (
        "accordion", "acoustic guitar", "brass", "drums", "electric guitar", "flute", "orchestra", "organ", "piano",
        "saxophone", "synthesizer", "violin",
    )),
    "moods": Choice("{} music", ("aggressive", "calm", "dark", "dreamy", "energetic", "epic", "happy", "sad")),
    "voice": Choice("{}", (SINGING, "instrumental music"), min_probability=0.9),
}  # fmt: skip


class Tagger:
    def __init__(self, name: str, device: torch.device) -> None:
        self.name = name
        self._scorer = Scorer(name, device, advice="Give --clap a CLAP by hub name or folder, or none.")
        if not self._scorer.embeds_text:
            raise UserError(f"{name} is a {self._scorer.kind} model, which reads no text. Give --clap a CLAP, or none.")
        self._texts = {
            field: normalize(self._scorer.text([choice.description.format(value) for value in choice.values]))
            for field, choice in CHOICES.items()
        }

    def __call__(self, track: Clip) -> dict[str, str]:
        """Only the fields that are not in doubt."""
        count = int(np.clip(track.duration // CLAP_SECONDS, 1, EXCERPTS))
        starts = (np.arange(count) + 0.5) / count * max(track.duration - CLAP_SECONDS, 0)
        with audio.reading_forward():
            excerpts = [track.read(RATE, start, CLAP_SECONDS * RATE) for start in starts]
        heard = normalize(normalize(self._scorer.audio(excerpts, RATE)).mean(0), dim=0)

        tags = {}
        for field, choice in CHOICES.items():
            probabilities = (SHARPNESS * self._texts[field] @ heard).softmax(0)
            if probabilities.max() >= choice.min_probability:
                tags[field] = choice.values[int(probabilities.argmax())]
        return tags
