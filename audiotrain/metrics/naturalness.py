"""The mean opinion score (MOS) that listeners would give to speech, as Distill-MOS predicts it."""

import io
import math
from contextlib import redirect_stdout

import numpy as np
import soxr
import torch

from audiotrain.utils.errors import UserError, first_line
from audiotrain.utils.pretrained import import_without
from audiotrain.utils.randomness import random_state_kept

RATE = 16000
# It scores a window for each second of a clip, all in one batch, which for a minute would take gigabytes.
LONGEST_SECONDS = 10


class MosPredictor:
    """Microsoft's Distill-MOS, whose package carries its weights."""

    def __init__(self, device: torch.device) -> None:
        try:
            distillmos = import_without("distillmos", unused="torchaudio")
        except ImportError as error:
            raise UserError(f"MOS needs Distill-MOS ({first_line(error)}): pip install distillmos") from error
        with random_state_kept(device), redirect_stdout(io.StringIO()):  # It prints where its weights are.
            self._model = distillmos.ConvTransformerSQAModel().eval().to(device)
        self._device = device

    @torch.no_grad()
    def __call__(self, sound: np.ndarray, rate: int) -> float:
        """From 1 to 5. A long sound gets the mean of its equal parts."""
        samples = torch.from_numpy(soxr.resample(sound, rate, RATE)).to(self._device)
        parts = max(1, math.ceil(len(samples) / (LONGEST_SECONDS * RATE)))
        scores = [self._model(part[None]).item() for part in samples.tensor_split(parts)]
        return float(np.mean(scores))
