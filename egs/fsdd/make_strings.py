"""Join FSDD's single digits into strings: python make_strings.py DATA OUT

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
STRINGS_OF_EACH_SPEAKER = {"test": 12, "valid": 10, "train": 1000}
SHARES_OF_LENGTHS = (0.05, 0.15, 0.25, 0.3, 0.25)  # In training, of one to five digits.
LEVEL = 0.08  # RMS. The speakers were recorded up to 30 dB apart.


def trimmed(samples: np.ndarray) -> np.ndarray:
    """Without the silence round it, whose length no text predicts."""
    power = np.convolve(samples**2, np.ones(RATE // 50), "same")
    loud = np.flatnonzero(power > 3e-4 * power.max())
    return samples[max(loud[0] - RATE // 25, 0) : loud[-1] + RATE // 25]  # The margins keep soft consonants.


def recordings(data: Path) -> dict[tuple[str, str, int], list[np.ndarray]]:
    """By split, speaker and digit."""
    found = defaultdict(list)
    for path in sorted(data.glob("recordings/*_*_*.wav")):
        digit, speaker, take = path.stem.split("_")
        split = "test" if int(take) < 5 else "valid" if int(take) == 5 else "train"
        samples = trimmed(soundfile.read(path)[0])
        found[split, speaker, int(digit)].append(samples * min(LEVEL / samples.std(), 0.9 / abs(samples).max()))
    if not found:
        sys.exit(f"{data} has no recordings/DIGIT_SPEAKER_TAKE.wav. Give a copy of the Free Spoken Digit Dataset.")
    return found


def main(data: Path, out: Path) -> None:
    found, rng = recordings(data), np.random.default_rng(0)
    rows, held_out = ["file_name,text,speaker,split"], set()
    (out / "audio").mkdir(parents=True, exist_ok=True)
    for split, count in STRINGS_OF_EACH_SPEAKER.items():
        for speaker in sorted({speaker for _, speaker, _ in found}):
            for number in range(count):
                while True:
                    length = 1 + rng.choice(5, p=SHARES_OF_LENGTHS) if split == "train" else 4
                    digits = tuple(rng.integers(10, size=length).tolist())
                    if digits[:4] not in held_out and digits[1:] not in held_out:
                        break
                if split != "train":
                    held_out.add(digits)
                parts = [np.zeros(RATE // 10)]
                for digit in digits:
                    takes = found[split, speaker, digit]
                    parts += [takes[rng.integers(len(takes))], np.zeros(RATE // 6)]
                name = f"audio/{split}_{speaker}_{number:04d}.wav"
                soundfile.write(out / name, np.concatenate(parts), RATE)
                rows.append(f"{name},{' '.join(WORDS[digit] for digit in digits)},{speaker},{split}")
    (out / "metadata.csv").write_text("\n".join(rows) + "\n")
    print(f"Wrote {len(rows) - 1:,} strings to {out}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
