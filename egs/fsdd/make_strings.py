"""Join FSDD's single digits into strings.

    python make_strings.py DATA OUT

FSDD's own split is kept: takes 0 to 4 of each digit are its test set, and only test strings use them.
Take 5 is for validation. No four-digit string of validation or test is trained on, even inside a longer one.
"""

import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import soundfile

WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
RATE = 8000
VALIDATION_TAKE = 5
# Training comes last, so that it knows every held-out string.
STRINGS_PER_SPEAKER = {"test": 12, "valid": 10, "train": 1000}
HELD_OUT_LENGTH = 4
LENGTH_PROBABILITIES = (0.05, 0.15, 0.25, 0.3, 0.25)  # Of one to five digits, in training.

TARGET_RMS = 0.08  # The speakers were recorded up to 30 dB apart.
MAX_PEAK = 0.9
SILENCE_THRESHOLD = 3e-4  # Relative to a recording's highest power.

# In samples.
POWER_WINDOW = RATE // 50
TRIM_MARGIN = RATE // 25  # Keeps soft consonants.
LEADING_SILENCE = RATE // 10
PAUSE = RATE // 6

Digits = tuple[int, ...]
Recordings = dict[tuple[str, str, int], list[np.ndarray]]  # By split, speaker and digit.


def trim_silence(samples: np.ndarray) -> np.ndarray:
    """Remove the silence at both ends, whose length no text predicts."""
    power = np.convolve(samples**2, np.ones(POWER_WINDOW), "same")
    loud = np.flatnonzero(power > SILENCE_THRESHOLD * power.max())
    start = max(loud[0] - TRIM_MARGIN, 0)
    end = loud[-1] + TRIM_MARGIN
    return samples[start:end]


def normalize(samples: np.ndarray) -> np.ndarray:
    gain = min(TARGET_RMS / samples.std(), MAX_PEAK / abs(samples).max())
    return samples * gain


def split_of(take: int) -> str:
    if take < VALIDATION_TAKE:
        return "test"
    if take == VALIDATION_TAKE:
        return "valid"
    return "train"


def read_recordings(data: Path) -> Recordings:
    recordings: Recordings = defaultdict(list)
    for path in sorted(data.glob("recordings/*_*_*.wav")):
        digit, speaker, take = path.stem.split("_")
        split = split_of(int(take))
        samples, _ = soundfile.read(path)
        recordings[split, speaker, int(digit)].append(normalize(trim_silence(samples)))
    if not recordings:
        sys.exit(f"{data} has no recordings/DIGIT_SPEAKER_TAKE.wav. Give a copy of the Free Spoken Digit Dataset.")
    return recordings


def draw_digits(split: str, held_out: set[Digits], rng: np.random.Generator) -> Digits:
    """A string that contains none of the held-out ones."""
    while True:
        length = HELD_OUT_LENGTH
        if split == "train":
            length = 1 + rng.choice(len(LENGTH_PROBABILITIES), p=LENGTH_PROBABILITIES)
        digits = tuple(rng.integers(len(WORDS), size=length).tolist())
        # No string has over five digits, so a held-out one could only start at the first or the second.
        if digits[:HELD_OUT_LENGTH] not in held_out and digits[1:] not in held_out:
            return digits


def join_digits(takes_of_each_digit: list[list[np.ndarray]], rng: np.random.Generator) -> np.ndarray:
    """One random take of each digit, with a pause after it."""
    parts = [np.zeros(LEADING_SILENCE)]
    for takes in takes_of_each_digit:
        parts.append(takes[rng.integers(len(takes))])
        parts.append(np.zeros(PAUSE))
    return np.concatenate(parts)


def main(data: Path, out: Path) -> None:
    recordings = read_recordings(data)
    speakers = sorted({speaker for _, speaker, _ in recordings})
    rng = np.random.default_rng(0)
    (out / "audio").mkdir(parents=True, exist_ok=True)

    held_out: set[Digits] = set()
    rows = []
    for split, count in STRINGS_PER_SPEAKER.items():
        for speaker in speakers:
            for number in range(count):
                digits = draw_digits(split, held_out, rng)
                if split != "train":
                    held_out.add(digits)
                samples = join_digits([recordings[split, speaker, digit] for digit in digits], rng)
                name = f"audio/{split}_{speaker}_{number:04d}.wav"
                soundfile.write(out / name, samples, RATE)
                text = " ".join(WORDS[digit] for digit in digits)
                rows.append(f"{name},{text},{speaker},{split}\n")

    (out / "metadata.csv").write_text("file_name,text,speaker,split\n" + "".join(rows))
    print(f"Wrote {len(rows):,} strings to {out}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
