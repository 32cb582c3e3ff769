"""Copy a dataset with a metadata.csv as if it had been recorded in an ordinary room, with echo and a fan.

python benchmarks/simulate_room.py IN OUT [--rt60 SECONDS] [--drr DB] [--snr DB] [--seed N]
"""

import argparse
import csv
from pathlib import Path

import numpy as np
import soundfile
from scipy.signal import fftconvolve, lfilter

FIRST_REFLECTION_SECONDS = 0.005
FAN_CORNER_HZ = 300.0  # The fan's noise falls by 6 dB an octave above this.
LOUDEST = 0.98


def in_room(
    samples: np.ndarray, rate: int, rt60: float = 0.5, drr: float = 5.0, snr: float = 20.0, seed: int = 0
) -> np.ndarray:
    """Mono samples with reverberation and noise, at the same length. `rt60=0` and `snr=inf` leave either out.

    `drr` is how many dB the direct sound is above the reverberation. The seed chooses the room.
    """
    heard = samples.astype(np.float64)
    if rt60:
        times = np.arange(round(rt60 * rate)) / rate
        tail = np.random.default_rng(seed).standard_normal(len(times)) * 10 ** (-3 * times / rt60)
        tail[times < FIRST_REFLECTION_SECONDS] = 0
        heard += fftconvolve(heard, tail * 10 ** (-drr / 20) / np.linalg.norm(tail))[: len(heard)]
    white = np.random.default_rng([seed, len(samples)]).standard_normal(len(samples))
    fan = lfilter([1], [1, -np.exp(-2 * np.pi * FAN_CORNER_HZ / rate)], white)
    heard += fan * heard.std() / fan.std() * 10 ** (-snr / 20)
    return (heard / max(np.abs(heard).max() / LOUDEST, 1)).astype(np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, metavar="IN")
    parser.add_argument("out", type=Path, metavar="OUT")
    parser.add_argument("--rt60", type=float, default=0.5, help="seconds in which the echo falls by 60 dB")
    parser.add_argument("--drr", type=float, default=5.0, help="dB by which the direct sound is above the echo")
    parser.add_argument("--snr", type=float, default=20.0, help="dB by which the speech is above the fan")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with open(options.source / "metadata.csv", encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    options.out.mkdir(parents=True)
    for number, row in enumerate(rows):
        samples, rate = soundfile.read(options.source / row["file_name"], always_2d=True)
        row["file_name"] = f"{number:05}-{Path(row['file_name']).stem}.flac"
        heard = in_room(samples.mean(1), rate, options.rt60, options.drr, options.snr, options.seed)
        soundfile.write(options.out / row["file_name"], heard, rate)
    with open(options.out / "metadata.csv", "w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


if __name__ == "__main__":
    main()
