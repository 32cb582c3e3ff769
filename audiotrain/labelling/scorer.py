"""Audio and text embeddings from a pretrained encoder, for tagging music and for evaluation."""

import math
from collections.abc import Sequence

import numpy as np
import soxr
import torch
from torch import Tensor
from torch.nn.functional import normalize

from audiotrain.utils.devices import preserve_random_state
from audiotrain.utils.errors import UserError, first_line
from audiotrain.utils.hub import load_pretrained, transformers_quieted

ADVICE = (
    "Give the scorer as a CLAP or an audio encoder, by hub name or folder, such as openai/whisper-tiny; or as none."
)
CLAP_SECONDS = 10  # CLAP would crop a longer clip at random.
MAX_CAPTION_TOKENS = 128
WHISPER_STATES_PER_SECOND = 50
PROBE_CAPTIONS = ("a slow piano ballad", "loud metal with screaming and fast drums", "a dog barks in the rain")
# Limits on the lowest cosine among the probes. An encoder's states share a large mean, so its limit is higher.
MAX_CLAP_COSINE = 0.99
MAX_ENCODER_COSINE = 0.9999


class Scorer:
    """CLAP, which also embeds text, or any of transformers' audio encoders, whose states are averaged over time."""

    @transformers_quieted()
    def __init__(self, name: str, device: torch.device, advice: str = ADVICE) -> None:
        import transformers

        try:
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            self._extractor = transformers.AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
            self._rate = self._extractor.sampling_rate
            model_class = transformers.MODEL_MAPPING[type(config)]
        except Exception as error:  # The hub client has its own exception types.
            raise UserError(f"Cannot load the scorer {name} ({first_line(error)}). {advice}") from error
        self.name = name
        self.kind = config.model_type
        with preserve_random_state(device):
            self._model = load_pretrained(model_class, name, advice=advice, spare_heads=True).to(device)
        if self.embeds_text:
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        self._refuse_if_collapsed(advice)

    @property
    def embeds_text(self) -> bool:
        return self.kind == "clap"

    @torch.no_grad()
    @transformers_quieted()
    def audio(self, clips: Sequence[np.ndarray], rate: int) -> Tensor:
        """[clips, D] embeddings of 1-D clips."""
        embeddings = [self._embed(soxr.resample(clip, rate, self._rate)) for clip in clips]
        return torch.stack(embeddings).cpu().double()

    @torch.no_grad()
    @transformers_quieted()
    def text(self, captions: Sequence[str]) -> Tensor:
        """[captions, D] embeddings. This needs `embeds_text`."""
        inputs = self._tokenizer(
            list(captions), padding=True, truncation=True, max_length=MAX_CAPTION_TOKENS, return_tensors="pt"
        )
        embeddings = self._model.get_text_features(**inputs.to(self._model.device)).pooler_output
        return embeddings.cpu().double()

    def _refuse_if_collapsed(self, advice: str) -> None:
        """Some published conversions give every input the same embedding, and would score any model as perfect."""
        with preserve_random_state(self._model.device):
            probes = {"sounds": self.audio(_probe_clips(self._rate), self._rate)}
            if self.embeds_text:
                probes["captions"] = self.text(PROBE_CAPTIONS)
        limit = MAX_CLAP_COSINE if self.embeds_text else MAX_ENCODER_COSINE
        for kind, embeddings in probes.items():
            directions = normalize(embeddings)
            lowest_cosine = float((directions @ directions.T).min())
            if not lowest_cosine < limit:
                raise UserError(
                    f"The scorer {self.name} cannot tell {kind} apart: wholly different ones have a cosine of "
                    f"{lowest_cosine:.4f} or more, so its scores would mean nothing. {advice}"
                )

    def _embed(self, samples: np.ndarray) -> Tensor:
        if self.kind == "clap":
            chunks = np.array_split(samples, math.ceil(len(samples) / (CLAP_SECONDS * self._rate)))
            embeddings = [self._model.get_audio_features(**self._inputs(chunk)).pooler_output for chunk in chunks]
            return torch.cat(embeddings).mean(0)
        if self.kind == "whisper":
            states = self._model.encoder(**self._inputs(samples)).last_hidden_state
            before_padding = 1 + WHISPER_STATES_PER_SECOND * len(samples) // self._rate  # Whisper pads to 30 s.
            return states[0, :before_padding].mean(0)
        return self._model(**self._inputs(samples)).last_hidden_state[0].mean(0)

    def _inputs(self, samples: np.ndarray) -> dict[str, Tensor]:
        return self._extractor(samples, sampling_rate=self._rate, return_tensors="pt").to(self._model.device)


def _probe_clips(rate: int) -> list[np.ndarray]:
    """Two seconds each of hiss, a low hum, and high beeps."""
    time = np.arange(2 * rate) / rate
    hiss = np.random.default_rng(0).uniform(-1, 1, len(time))
    hum = np.sin(2 * np.pi * 110 * time)
    beeps = np.sin(2 * np.pi * 2000 * time) * (time % 0.25 < 0.1)
    return [(0.3 * clip).astype(np.float32) for clip in (hiss, hum, beeps)]
