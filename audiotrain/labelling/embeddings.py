"""Pretrained embeddings for labelling and evaluation: of speakers, with their clustering, and of music and captions."""

import io
import math
from collections.abc import Sequence

import numpy as np
import soxr
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.functional import normalize

from audiotrain.utils.devices import preserve_random_state
from audiotrain.utils.errors import UserError, first_line
from audiotrain.utils.hub import file_from_wheel, load_pretrained, transformers_quieted

# Resemblyzer cannot be installed without a compiler, so only its weights are taken.
WEIGHTS = ("resemblyzer", "0.1.4", "resemblyzer/pretrained.pt")
WEIGHTS_SHA256 = "39373b86598fa3da9fcddee6142382efe09777e8d37dc9c0561f41f0070f134e"
# The architecture and features of those weights.
RATE = 16000
FFT = 400
HOP = 160
MELS = 40
WIDTH = 256
LAYERS = 3
LEVEL_DBFS = -30
WINDOW_FRAMES = 160
WINDOW_STEP_FRAMES = 77
LEAST_SHARE_OF_WINDOW = 0.75  # A last window with less speech than this is not used.

SILENCE_DB = 40  # Below the loudest block.
SILENCE_BLOCK = 512
BLOCKS_AVERAGED = 4

MIN_SECONDS_TO_CLUSTER = 1.6  # A shorter utterance can be as far from its own speaker as from another.
MOST_CLUSTERED = 600
SAME_SPEAKER = 0.83  # The minimum similarity at which two clusters are merged.
# A prior on the cosine between two utterances of one speaker, for clusters too small to estimate it.
ASSUMED_COSINE = 0.7
ASSUMED_COSINE_WEIGHT = 2


class SpeakerEncoder(nn.Module):
    """Resemblyzer's speaker-verification network (GE2E): an LSTM over overlapping windows of a mel spectrogram."""

    filters: Tensor

    def __init__(self, device: torch.device) -> None:
        from transformers.audio_utils import mel_filter_bank

        super().__init__()
        with preserve_random_state(device):
            self.lstm = nn.LSTM(MELS, WIDTH, LAYERS, batch_first=True)
            self.linear = nn.Linear(WIDTH, WIDTH)
        # The file predates the format that weights_only reads. Its checksum proves that it is the published file.
        content = io.BytesIO(file_from_wheel(*WEIGHTS, sha256=WEIGHTS_SHA256))
        stored = torch.load(content, map_location="cpu", weights_only=False)["model_state"]
        self.load_state_dict({name: stored[name] for name in self.state_dict()})
        filters = mel_filter_bank(FFT // 2 + 1, MELS, 0, RATE / 2, RATE, norm="slaney", mel_scale="slaney")
        self.register_buffer("filters", torch.from_numpy(filters).float())
        self.to(device).eval()

    @torch.no_grad()
    def forward(self, audio: np.ndarray, rate: int) -> np.ndarray:
        """1-D audio to a [WIDTH] unit vector, independent of level and pauses. Silence gives zeros."""
        samples = soxr.resample(audio, rate, RATE)
        if not samples.any():
            return np.zeros(WIDTH)
        samples = samples / np.abs(samples).max()
        # Remove the pauses. Each block is judged by the energy on both sides of its start.
        energies = np.add.reduceat(samples**2, np.arange(0, len(samples), SILENCE_BLOCK))
        around = np.convolve(energies, np.ones(BLOCKS_AVERAGED))[BLOCKS_AVERAGED // 2 - 1 :][: len(energies)]
        is_speech = around > around.max() * 10 ** (-SILENCE_DB / 10)
        speech = samples[np.repeat(is_speech, SILENCE_BLOCK)[: len(samples)]]
        speech = speech * 10 ** (LEVEL_DBFS / 20) / np.sqrt(np.mean(speech**2))
        spare_frames = max(len(speech) / HOP - LEAST_SHARE_OF_WINDOW * WINDOW_FRAMES, 0)
        window_count = math.floor(spare_frames / WINDOW_STEP_FRAMES) + 1

        padded = F.pad(torch.from_numpy(speech), (0, WINDOW_FRAMES * HOP)).to(self.filters)
        taper = torch.hann_window(FFT, device=padded.device)
        spectrum = torch.stft(padded, FFT, HOP, window=taper, pad_mode="constant", return_complex=True)
        mels = spectrum.abs().square().T @ self.filters  # [frames, MELS]
        windows = mels.unfold(0, WINDOW_FRAMES, WINDOW_STEP_FRAMES)[:window_count].transpose(1, 2)
        outputs, _ = self.lstm(windows)
        embeddings = F.normalize(self.linear(outputs[:, -1]).relu(), dim=1)
        return F.normalize(embeddings.sum(0), dim=0).cpu().numpy()


def cluster_speakers(embeddings: Sequence[Sequence[float]], seconds: Sequence[float]) -> list[int]:
    """A speaker number for each utterance. Long utterances are clustered, and each joins the nearest cluster.

    Clustering is agglomerative. The similarity of two clusters is the mean cosine between them, over the geometric mean
    of the cosines within each. So an actor, whose voice varies more than a newsreader's, still forms one cluster.
    """
    vectors = np.array(embeddings)
    long_enough = vectors[np.array(seconds) >= MIN_SECONDS_TO_CLUSTER]
    if not len(long_enough):
        return [0] * len(vectors)
    sums = long_enough[:: math.ceil(len(long_enough) / MOST_CLUSTERED)].copy()
    sizes = np.ones(len(sums))
    while len(sums) > 1:
        products = sums @ sums.T
        to_others = (np.diag(products) - sizes) / sizes  # A member's mean sum of cosines with the other members.
        within = (to_others + ASSUMED_COSINE_WEIGHT * ASSUMED_COSINE) / (sizes - 1 + ASSUMED_COSINE_WEIGHT)
        scales = sizes * np.sqrt(within)
        similarities = np.triu(products / np.outer(scales, scales), 1)
        kept, merged = np.unravel_index(similarities.argmax(), similarities.shape)
        if similarities[kept, merged] < SAME_SPEAKER:
            break
        sums[kept] += sums[merged]
        sizes[kept] += sizes[merged]
        sums, sizes = np.delete(sums, merged, axis=0), np.delete(sizes, merged)
    centroids = sums / np.linalg.norm(sums, axis=1, keepdims=True)
    return (vectors @ centroids.T).argmax(1).tolist()


SCORER_ADVICE = (
    "Give the scorer as a CLAP or an audio encoder, by hub name or folder, such as openai/whisper-tiny; or as none."
)
DEFAULT_CLAP = "laion/clap-htsat-unfused"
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
    def __init__(self, name: str, device: torch.device, advice: str = SCORER_ADVICE) -> None:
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
        self.embeds_text = self.kind == "clap"
        with preserve_random_state(device):
            self._model = load_pretrained(model_class, name, advice=advice, spare_heads=True).to(device)
        if self.embeds_text:
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        self._refuse_if_collapsed(advice)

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
        time = np.arange(2 * self._rate) / self._rate
        hiss = np.random.default_rng(0).uniform(-1, 1, len(time))
        hum = np.sin(2 * np.pi * 110 * time)
        beeps = np.sin(2 * np.pi * 2000 * time) * (time % 0.25 < 0.1)
        sounds = [(0.3 * sound).astype(np.float32) for sound in (hiss, hum, beeps)]
        with preserve_random_state(self._model.device):
            probes = {"sounds": self.audio(sounds, self._rate)}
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
