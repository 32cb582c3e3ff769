"""What the codec does to a little of the real audio."""

import math

import numpy as np
import soxr
import torch

from audiotrain.codec.base import Codec
from audiotrain.commands.doctor.findings import Finding
from audiotrain.corpus.clip import Clip
from audiotrain.utils import registry

SECONDS = 10
# The same for every codec, so that their distances compare.
RATE = 16000
WINDOW = 1024
RANGE_DB = 60  # Below the original's loudest bin. What is quieter in both is left out.
SILENCE = 1e-4


@torch.no_grad()
def round_trip(codec: Codec, clip: Clip, device: torch.device) -> Finding:
    """It never fails a job, since a codec is the user's to choose."""
    frames = max(int(min(clip.duration, SECONDS) * codec.frame_rate), 1)
    sound = clip.read(codec.sample_rate, samples=frames * codec.hop)
    tokens = codec.to(device).encode(torch.from_numpy(sound)[None].to(device))[0]
    restored = codec.decode(tokens[None])[0].cpu().numpy()

    bits = codec.codebooks * codec.frame_rate * math.log2(codec.codebook_size)
    used = max(len(stream.unique()) for stream in tokens)
    distance = _spectral_distance(sound, restored, codec.sample_rate)
    detail = (
        f"{bits / 1000:.3g} kbit/s; {frames:,} frames of one clip use up to {used} of {codec.codebook_size} "
        f"codes, and come back {distance:.1f} dB from their spectrum"
    )
    if codec.kind not in registry.BUILT_IN["codec"]:
        detail += "\nthe cache does not see edits to its code: after one, run `python -m audiotrain cache clear`"
    is_dead = used == 1 or np.abs(restored).max() < SILENCE
    if is_dead and np.abs(sound).max() > SILENCE:
        return Finding("codec", "warning", detail, "It gives one code or silence. Check its weights, or its fit.")
    return Finding("codec", "ok", detail)


def _spectral_distance(original: np.ndarray, restored: np.ndarray, rate: int) -> float:
    """The mean difference of their spectrograms, in decibels."""
    sounds = torch.from_numpy(np.stack([soxr.resample(sound, rate, RATE) for sound in (original, restored)]))
    spectra = torch.stft(sounds, WINDOW, window=torch.hann_window(WINDOW), pad_mode="constant", return_complex=True)
    decibels = 20 * spectra.abs().clamp(min=1e-10).log10()
    floor = decibels[0].max() - RANGE_DB
    first, second = decibels.clamp(min=floor)
    is_audible = torch.maximum(first, second) > floor
    return float((first - second).abs()[is_audible].mean())
