"""Train the network that measures and removes noise and reverberation, on dry speech in simulated rooms.

python egs/cleaner/train.py SPEECH OUT.safetensors [--steps N]
"""

import argparse
from pathlib import Path

import numpy as np
import soxr
import torch
from safetensors.torch import save_file
from scipy import fft
from scipy.signal import lfilter

from audiotrain import audio
from audiotrain.audio import room
from audiotrain.audio.room import BANDS, BINS, band_powers, band_weights
from audiotrain.training.optimizers import Muon

RATE = 18000  # At 16 kHz, resampling would empty the top bands, and the network would always mute them.
HOP = RATE // room.FRAME_RATE
HERTZ = np.linspace(0, 8000, BINS)
AUDIBLE = HERTZ >= 100  # Rumble does not count in the SNR.
ROOMS = 1500
NOISE_SECONDS = 120
BATCH_FRAMES = 3000
CLIP_FRAMES = (100, 200, 300, 300, 375, 500)
WIDTH = 128
BAND_INPUTS = 4
BAND_WIDTH = 16
LEARNING_RATE = 4e-3
WARMUP_STEPS = 60
COMPRESSION = 0.125  # Powers are compared after raising them to this exponent, so that quiet sounds count too.
LOST_SPEECH_COST = 1.5  # Against noise that is left. Otherwise faint consonants come out too weak.
MEASUREMENT_WEIGHT = 0.004

rng = np.random.default_rng(0)


def stft(samples: np.ndarray) -> np.ndarray:
    """[frames, BINS]"""
    return room.spectra_of(samples, RATE)[:, :BINS]


def log_uniform(low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def response(ripple_db: float, tilt_db: float = 0.0, hertz: np.ndarray = HERTZ) -> np.ndarray:
    """A random smooth amplitude response, with a tilt in dB an octave above a random corner."""
    mels = np.log1p(hertz / 500)
    points = rng.normal(0, ripple_db, rng.integers(3, 12))
    ripple = np.interp(mels / mels[-1], np.linspace(0, 1, len(points)), points)
    octaves = np.log2(1 + (hertz / log_uniform(80, 1500)) ** 2) / 2
    return (10 ** ((ripple + tilt_db * octaves) / 20)).astype(np.float32)


def dried_speaker(paths: list[Path]) -> np.ndarray:
    """A speaker's clips with pauses between them, less the hiss and the faint echo that a synthetic voice inherits."""
    parts = []
    for path in paths:
        samples = audio.read(path, RATE)
        spectra = room.spectra_of(samples, RATE)
        powers = band_powers(spectra) + 1e-12
        echo = lfilter([0, 0, 0, 0, 0, 0.005], [1, -0.75], powers, axis=0)
        gains = np.sqrt(np.maximum(1 - (echo + 2 * np.percentile(powers, 4, axis=0)) / powers, 0.02))
        parts.append(room.samples_of(spectra * (gains @ band_weights(spectra.shape[1]).T), RATE, len(samples)))
        parts.append(np.zeros(round(log_uniform(0.02, 0.9) * RATE)))
    return np.concatenate(parts).astype(np.float32)


def impulse_response() -> np.ndarray:
    """The direct sound, and reflections that grow denser as they decay. High frequencies usually decay faster."""
    rt60 = log_uniform(0.15, 1.0) if rng.random() < 0.75 else rng.uniform(1.0, 2.6)
    times = np.arange(round(min(rt60 + 0.15, 2) * RATE)) / RATE
    hertz = fft.rfftfreq(len(times), 1 / RATE)
    density = np.minimum(0.003 + (times / log_uniform(0.005, 0.15)) ** 2, 1)
    reflections = rng.standard_normal(len(times)) * (rng.random(len(times)) < density) / np.sqrt(density)
    spectrum = fft.rfft(reflections) * response(2.5, rng.uniform(-1.5, 0.5), hertz)
    low = 1 / (1 + (hertz / log_uniform(400, 4000)) ** 2)
    decays = [(low, rt60), (1 - low, rt60 * rng.uniform(0.45, 1.15))]
    tail = sum(fft.irfft(spectrum * band, len(times)) * 10 ** (-3 * times / seconds) for band, seconds in decays)
    tail[times < log_uniform(0.002, 0.03)] = 0
    if rng.random() < 0.25:  # Linear prediction has already removed part of the late reverberation.
        tail[times > rng.uniform(0.02, 0.04)] *= rng.uniform(0.2, 0.7)
    if rng.random() < 0.1:  # A distinct echo.
        tail[rng.integers(RATE // 50, RATE // 4)] += np.linalg.norm(tail) * rng.uniform(0.3, 1)
    direct_db = rng.triangular(-5, 4, 22) + 2 * rt60
    tail *= 10 ** (-direct_db / 20) / np.linalg.norm(tail)
    tail[0] = 1
    return tail.astype(np.float32)


class Simulator:
    """Makes examples: the band powers as they are heard, those of the direct sound, and the SNR and C50."""

    def __init__(self, folder: Path) -> None:
        folders = sorted(path for path in folder.iterdir() if path.is_dir())
        self.speakers = [dried_speaker(sorted(speaker.glob("*.flac"))) for speaker in folders]
        self.rooms = [impulse_response() for _ in range(ROOMS)]
        length = NOISE_SECONDS * RATE
        self.hiss = stft(rng.standard_normal(length))
        crowds = [sum(self.speech(10 * RATE) for _ in range(12)) for _ in range(NOISE_SECONDS // 10)]
        self.babble = stft(np.concatenate(crowds))

    def speech(self, length: int) -> np.ndarray:
        """Resampling moves the pitch, the formants and the pace."""
        samples = self.speakers[rng.integers(len(self.speakers))]
        speed = log_uniform(0.85, 1.3)
        needed = round(length * speed) + HOP
        start = rng.integers(len(samples) - needed)
        excerpt = soxr.resample(samples[start : start + needed], RATE * speed, RATE)[:length]
        return excerpt if excerpt.std() > 0.01 else self.speech(length)

    def noise(self, frames: int) -> np.ndarray:
        """[frames, BINS]: a fan, hiss or distant voices, at times with hum, clicks or a wavering level."""
        is_babble = rng.random() < 0.08
        source, tilt = (self.babble, rng.uniform(-3, 1)) if is_babble else (self.hiss, rng.uniform(-8, 1.5))
        start = rng.integers(len(source) - frames)
        noise = source[start : start + frames] * response(rng.uniform(0, 5), tilt)
        level = np.sqrt(np.mean(np.abs(noise) ** 2))
        if rng.random() < 0.2:
            phases = 2 * np.pi * rng.choice([50, 60, 100, 120, log_uniform(80, 2000)]) / RATE * np.arange(frames * HOP)
            phases = phases.astype(np.float32)
            hum = stft(sum(rng.random() ** 2 * np.sin(k * phases) for k in range(1, rng.integers(2, 7))))
            noise += hum[:frames] * (level / np.sqrt(np.mean(np.abs(hum) ** 2)) * log_uniform(0.2, 3))
        if rng.random() < 0.2:
            knots = rng.normal(0, 0.3, rng.integers(2, 12))
            noise *= np.exp(np.interp(np.linspace(0, len(knots) - 1, frames), range(len(knots)), knots))[:, None]
        if rng.random() < 0.1:
            clicks = lfilter([1], [1, -rng.uniform(0.2, 0.8)], rng.random(frames) < 0.01)
            noise += self.hiss[:frames] * response(5) * (clicks[:, None] * level * log_uniform(0.1, 0.6))
        return noise

    def example(self, frames: int) -> tuple[np.ndarray, np.ndarray, tuple[float, float]]:
        length = (frames - room.OVERLAP + 1) * HOP
        dry = self.speech(length)
        voice = response(rng.uniform(1, 5), rng.uniform(-4.5, 2))
        heard = direct = stft(dry) * voice
        c50 = room.HIGHEST_C50
        if rng.random() < 0.78:
            impulse = self.rooms[rng.integers(ROOMS)]
            early, late = np.split(impulse**2, [RATE // 20])
            c50 = min(10 * np.log10(early.sum() / late.sum()), c50)
            size = fft.next_fast_len(length + len(impulse), real=True)
            spectrum = fft.rfft(dry, size)
            # The first reflections only colour the voice, as a microphone does, so the target keeps them.
            first = impulse * np.exp(-np.arange(len(impulse), dtype=np.float32) / (0.006 * RATE))
            wet, near = (fft.irfft(spectrum * fft.rfft(part, size), size) for part in (impulse, first[: RATE // 20]))
            if rng.random() < 0.3:  # The clip starts in the echo of earlier speech.
                wet[: size - length] += wet[length:]
            heard, direct = (stft(samples[:length]) * voice for samples in (wet, near))

        snr = rng.triangular(3, 20, 52) if rng.random() < 0.75 else rng.uniform(48, 75)
        noise = self.noise(frames)
        speech_power, noise_power = (np.mean(np.abs(spectra[:, AUDIBLE]) ** 2) for spectra in (heard, noise))
        heard = heard + noise * np.float32(np.sqrt(speech_power / noise_power) * 10 ** (-snr / 20))

        microphone = 1 / np.sqrt(1 + (log_uniform(10, 200) / (HERTZ + 5)) ** 4)
        if rng.random() < 0.5:
            microphone *= np.clip((rng.choice([rng.uniform(3400, 7000), rng.uniform(7000, 8000)]) - HERTZ) / 200, 0, 1)
        kept = np.ones((frames, BANDS), np.float32)
        if rng.random() < 0.12:  # Lossy coding leaves holes in the high bands.
            holes = rng.random((frames // 4 + 1, BANDS)) < np.linspace(-0.3, rng.uniform(0.05, 0.3), BANDS)
            kept[holes.repeat(4, 0)[:frames]] = log_uniform(1e-3, 0.1)
        if rng.random() < 0.1:  # An editor or a noise gate has silenced a stretch.
            quietest = np.argsort(np.convolve(band_powers(direct).sum(1), np.ones(15), "same"))
            kept[quietest[: rng.integers(frames // 5)]] = 0
        heard, direct = (band_powers(spectra * microphone.astype(np.float32)) * kept for spectra in (heard, direct))
        loudness = heard.sum(1).mean()
        return heard / loudness, direct / loudness, (min(snr, room.HIGHEST_SNR), c50)


def new_weights() -> dict[str, torch.Tensor]:
    features = room.features_of(np.ones((1, 1, BANDS))).shape[-1]
    layers = {  # Inputs, outputs, and the scale of the first weights.
        "input": (2 * BANDS, WIDTH, 1.0),
        "bands": (WIDTH, BANDS * BAND_INPUTS, 0.5),
        "logits": (WIDTH, BANDS, 0.1),
        "band.own": (features, BAND_WIDTH, 2.0),
        "band.shared": (BAND_INPUTS, BAND_WIDTH, 0.5),
        "band.out": (BAND_WIDTH, 1, 0.5),
        "room.in": (2 * WIDTH, WIDTH // 2, 1.0),
        "room.out": (WIDTH // 2, 2, 0.1),
    }
    for number in range(len(room.DILATIONS)):
        layers[f"blocks.{number}.in"] = (3 * WIDTH, WIDTH, 1.0)
        layers[f"blocks.{number}.out"] = (WIDTH, WIDTH, 0.3)
        layers[f"summaries.{number}"] = (WIDTH, WIDTH, 0.1)
    weights = {}
    for name, (inputs, outputs, scale) in layers.items():
        weights[f"{name}.weight"] = torch.randn(inputs, outputs) * scale / inputs**0.5
        weights[f"{name}.bias"] = torch.zeros(outputs)
    del weights["band.shared.bias"]
    weights["room.out.bias"] += 1.2
    return {name: values.requires_grad_() for name, values in weights.items()}


def losses(weights: dict[str, torch.Tensor], simulator: Simulator) -> tuple[torch.Tensor, torch.Tensor]:
    """The error of the cleaned bands, and of the SNR and C50, on a new batch."""
    frames = rng.choice(CLIP_FRAMES)
    examples = [simulator.example(frames) for _ in range(BATCH_FRAMES // frames)]
    heard, direct, truth = (np.array(part, np.float32) for part in zip(*examples, strict=True))
    logits, measured = room.network(weights, torch.from_numpy(room.features_of(heard)), torch)
    heard, direct = (torch.from_numpy((powers + 1e-12) ** COMPRESSION) for powers in (heard, direct))
    log_gains = torch.nn.functional.logsigmoid(logits) + np.log(room.MAX_GAIN)
    cleaned = heard * (2 * COMPRESSION * log_gains).exp()
    target = torch.maximum(direct, heard * 1e-5**COMPRESSION)  # 50 dB less is enough.
    errors = torch.nn.functional.smooth_l1_loss(measured, torch.from_numpy(truth) / room.DB_IN_A_UNIT, beta=0.2)
    costs = torch.where(cleaned < target, LOST_SPEECH_COST, 1.0)
    return (costs * (cleaned - target).square()).mean(), errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", type=Path, help="a folder of dry FLAC clips for each speaker")
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=4000)
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    simulator = Simulator(options.speech)
    weights = new_weights()
    # Muon takes the matrices that have ".blocks." in their names.
    hidden = ("input", "bands", "blocks")
    named = [(f".blocks.{name}" if name.startswith(hidden) else name, values) for name, values in weights.items()]
    optimizer = Muon(named, lr=LEARNING_RATE, weight_decay=0.02, momentum=0.9)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / WARMUP_STEPS, 1 - step / options.steps)
    )
    recent = []
    for step in range(1, options.steps + 1):
        cleaning, measuring = losses(weights, simulator)
        optimizer.zero_grad()
        (100 * (cleaning + MEASUREMENT_WEIGHT * measuring)).backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        optimizer.step()
        schedule.step()
        recent.append((cleaning.item() ** 0.5, measuring.item()))
        if step % 100 == 0 or step == options.steps:
            print(f"step {step}: cleaning and measuring errors {np.mean(recent, 0).round(4)}", flush=True)
            recent.clear()
            save_file({name: values.detach().half() for name, values in weights.items()}, options.out)


if __name__ == "__main__":
    main()
