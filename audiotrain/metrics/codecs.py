"""Evaluating codecs: bit rate, codebook use and fidelity, and for speech the round trip's WER and MOS."""

import math
from collections.abc import Sequence
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from audiotrain.codec.base import Codec
from audiotrain.corpus.clip import Clip
from audiotrain.data.sampler import evenly
from audiotrain.labelling.vad import is_mostly_speech
from audiotrain.metrics import fidelity, speech
from audiotrain.metrics.base import Evaluation, metrics_for, plug_in_scores
from audiotrain.metrics.evaluation import DEFAULT_ASR, Judges
from audiotrain.metrics.fidelity import RATE
from audiotrain.metrics.music import LONGEST_SECONDS, excerpt_starts
from audiotrain.utils import console
from audiotrain.utils.devices import evaluating, preserve_random_state, seeded
from audiotrain.utils.errors import UserError

FIDELITY = {
    "si_snr": fidelity.si_snr,
    "stft_distance": fidelity.stft_distance,
    "onset_correlation": fidelity.onset_correlation,
    "chroma_correlation": fidelity.chroma_correlation,
}
MIN_FRAMES_PER_CODE = 2
MAX_REAL_CER = 0.6  # Texts that Whisper misses by more than this in the real audio are taken for captions.


class CodecTest:
    """Excerpts of held-out audio, on which any number of codecs can be scored.

    `task` is "music" or "speech", and is detected if it is None. `language` is that of any transcripts.
    """

    def __init__(
        self,
        held_out: Sequence[Clip],
        split: str,
        judges: Judges,
        limit: int,
        language: str,
        device: torch.device,
        task: str | None = None,
    ) -> None:
        self._split = split
        self._device = device
        self._language = language
        self._asr_name = judges.asr or DEFAULT_ASR
        self._is_task_given = task is not None
        with preserve_random_state(device):  # Building the detector draws random weights.
            self._is_speech = (task or task_of(held_out)) == "speech"
        self._metrics = metrics_for("speech" if self._is_speech else "music", judges.metrics)
        self._not_measured: list[str] = []

        self._excerpts, self._texts = [], []
        for clip, offset in excerpt_starts(held_out, LONGEST_SECONDS, limit):
            samples = clip.read(RATE, offset, round(min(LONGEST_SECONDS, clip.duration) * RATE))
            if not fidelity.is_silent(samples):
                self._excerpts.append(samples)
                self._texts.append(clip.text)
        if not self._excerpts:
            raise UserError(f"The {split} audio is silent, so a codec cannot be scored on it. Give other audio.")
        # A transcript needs its whole clip.
        self._transcribed = evenly([clip for clip in held_out if any(map(str.isalnum, clip.text))], limit)

    def score(self, codec: Codec, seed: int = 0) -> Evaluation:
        """The rows real and codec. The real audio has only the measures that need no original."""
        with preserve_random_state(self._device):
            real = self._real_scores
        not_measured = list(self._not_measured)
        with seeded(self._device, seed), evaluating(codec):
            tokens, restored, measured = [], [], []
            with console.progress("Encoding and decoding", len(self._excerpts)) as advance:
                for original in self._excerpts:
                    codes, sound = fidelity.round_trip(codec, original)
                    tokens.append(codes.cpu())
                    restored.append(sound)
                    measured.append({name: measure(original, sound) for name, measure in FIDELITY.items()})
                    advance(1)

            scores = {"bit_rate": codec.bit_rate}
            if (use := codebook_use(torch.cat(tokens, 1), codec.codebook_size)) is not None:
                scores["codebook_use"] = use
            else:
                seconds = math.ceil(MIN_FRAMES_PER_CODE * codec.codebook_size / codec.frame_rate)
                not_measured.append(f"Codebook use needs {seconds:,} s of audio for {codec.codebook_size:,} codes.")
            scores |= {name: fmean(excerpt[name] for excerpt in measured) for name in FIDELITY}
            if "wer" in real:
                whole = [fidelity.round_trip(codec, clip.read(RATE))[1] for clip in self._transcribed]
                scores |= self._error_rates(whole, "codec")
            scores |= self._scores_without_original(restored, "codec")

        results = Evaluation(clips=len(self._excerpts), seconds=LONGEST_SECONDS, split=self._split)
        if "wer" in real:
            results["asr"] = self._asr_name
        results.update(real=dict(real), codec=scores, not_measured=not_measured)
        return results

    @cached_property
    def _real_scores(self) -> dict[str, float]:
        scores: dict[str, float] = {}
        if self._is_speech and not self._transcribed:
            self._not_measured.append("WER needs clips with transcripts.")
        elif self._is_speech:
            rates = self._error_rates([clip.read(RATE) for clip in self._transcribed], "real")
            if self._is_task_given or rates["cer"] <= MAX_REAL_CER:
                scores = rates
            else:
                self._not_measured.append(
                    f"WER needs transcripts, and {self._asr_name} hears other words than these texts in the real "
                    "audio. Set speech.language or a better --asr, or give --task speech to measure it anyway."
                )
        return scores | self._scores_without_original(self._excerpts, "real")

    def _error_rates(self, sounds: list[np.ndarray], row: str) -> dict[str, float]:
        transcripts = self._asr(sounds, RATE, f"Transcribing ({row})")
        return speech.error_rates([clip.text for clip in self._transcribed], transcripts, self._language)

    def _scores_without_original(self, sounds: list[np.ndarray], row: str) -> dict[str, Any]:
        scores = plug_in_scores(self._metrics, {row: sounds}, self._texts, RATE)[row]
        if self._is_speech and "mos" not in scores and self._mos:
            with console.progress(f"Predicting MOS ({row})", len(sounds)) as advance:
                ratings = []
                for sound in sounds:
                    ratings.append(self._mos(sound, RATE))
                    advance(1)
            scores["mos"] = fmean(ratings)
        return scores

    @cached_property
    def _asr(self) -> speech.EvaluationASR:
        return speech.EvaluationASR(self._asr_name, self._language, self._device)

    @cached_property
    def _mos(self) -> speech.MosPredictor | None:
        try:
            return speech.MosPredictor(self._device)
        except UserError as error:  # Distill-MOS is not installed.
            self._not_measured.append(str(error))
            return None


def task_of(clips: Sequence[Clip]) -> str:
    """What `label` would take the clips for: "speech" or "music"."""
    return "speech" if is_mostly_speech(clips) else "music"


def codebook_use(tokens: Tensor, codebook_size: int) -> float | None:
    """The distinct codes in [K, T] tokens, as a share of those in T uniform draws. It is a mean over the codebooks.

    With many frames that is the share of the codes that occur. With too few frames to tell, the result is None.
    """
    frames = tokens.shape[1]
    if frames < MIN_FRAMES_PER_CODE * codebook_size:
        return None
    expected = codebook_size * (1 - (1 - 1 / codebook_size) ** frames)
    return fmean(min(len(stream.unique()) / expected, 1.0) for stream in tokens)
