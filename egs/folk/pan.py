"""Make stereo clips of a third of the rendered ones, each on a side that its caption names.

python pan.py CLIPS OUT
"""

import csv
import sys
from pathlib import Path

import numpy as np
from render import RATE

from audiotrain import audio

FAR_SIDE_GAIN = 0.25  # 12 dB down.
GAINS = {"left": [1, FAR_SIDE_GAIN], "right": [FAR_SIDE_GAIN, 1]}


def main(clips: Path, out: Path) -> None:
    rows = list(csv.DictReader((clips / "metadata.csv").read_text().splitlines()))
    rng = np.random.default_rng(0)
    lines = ["file_name,keywords,instrument,key,bpm,split"]
    for number, row in enumerate(rows):
        if row["split"] == "train" and number % 3:
            continue
        side = rng.choice(list(GAINS))
        name = f"{number:04d}.flac"
        audio.write(out / name, np.outer(GAINS[side], audio.read(clips / row["file_name"], RATE)), RATE)
        lines.append(",".join([name, f"on the {side}", row["instrument"], row["key"], row["bpm"], row["split"]]))
    (out / "metadata.csv").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
