"""Fréchet audio distance and text-audio similarity, from a pretrained encoder."""

from collections.abc import Sequence

import numpy as np
import soxr
import torch
from torch import Tensor
from torch.nn.functional import normalize

from audiotrain.errors import UserError, first_line
from audiotrain.pretrained import load_pretrained, quiet_transformers

ADVICE = (
    "Give the scorer as a CLAP or an audio encoder, by hub name or folder, such as openai/whisper-tiny; or as none."
)
CLAP_SECONDS = 10  # It would crop a longer clip at random.


class Scorer:
    """CLAP, which also embeds text, or any of transformers' audio encoders, whose states are averaged over time."""

    def __init__(self, name: str, device: torch.device) -> None:
        import transformers

        quiet_transformers()
        try:
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            self._features = transformers.AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
            self._rate, model_class = self._features.sampling_rate, transformers.MODEL_MAPPING[type(config)]
        except Exception as error:  # The hub client raises kinds of its own.
            raise UserError(f"Cannot load the scorer {name} ({first_line(error)}). {ADVICE}") from error
        self.name, self.kind = name, config.model_type
        self._model = load_pretrained(model_class, name, advice=ADVICE, spare_heads=True).to(device)
        if self.kind == "clap":
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)

    @torch.no_grad()
    def audio(self, sounds: Sequence[np.ndarray], rate: int) -> Tensor:
        """[clips, D]"""
        return torch.stack([self._one(soxr.resample(sound, rate, self._rate)) for sound in sounds]).double().cpu()

    @torch.no_grad()
    def text(self, captions: Sequence[str]) -> Tensor:
        inputs = self._tokenizer(list(captions), padding=True, truncation=True, max_length=128, return_tensors="pt")
        return self._model.get_text_features(**inputs.to(self._model.device)).pooler_output.double().cpu()

    def _one(self, samples: np.ndarray) -> Tensor:
        def inputs(some: np.ndarray) -> dict[str, Tensor]:
            return self._features(some, sampling_rate=self._rate, return_tensors="pt").to(self._model.device)

        if self.kind == "clap":
            pieces = np.array_split(samples, -(-len(samples) // (CLAP_SECONDS * self._rate)))
            embedded = [self._model.get_audio_features(**inputs(piece)).pooler_output for piece in pieces]
            return torch.cat(embedded).mean(0)
        if self.kind == "whisper":  # It pads to 30 s, at 50 states a second.
            states = self._model.encoder(**inputs(samples)).last_hidden_state
            return states[0, : 1 + 50 * len(samples) // self._rate].mean(0)
        return self._model(**inputs(samples)).last_hidden_state[0].mean(0)


def frechet(a: Tensor, b: Tensor) -> float:
    """Between the Gaussians of two sets of [N, D] vectors. It falls as N grows, so compare only at equal N."""
    x, y = ((rows - rows.mean(0)) / (len(rows) - 1) ** 0.5 for rows in (a, b))
    # The trace of the root of the covariances' product, which stays exact with fewer rows than dimensions.
    shared = torch.linalg.svdvals(x @ y.T).sum()
    return max(float((a.mean(0) - b.mean(0)).square().sum() + x.square().sum() + y.square().sum() - 2 * shared), 0.0)


def similarity(audio: Tensor, text: Tensor) -> float:
    return float((normalize(audio) * normalize(text)).sum(1).mean())
