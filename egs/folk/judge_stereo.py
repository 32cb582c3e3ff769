"""Is the music louder on the side that its caption asks for? The model plays each test caption for both sides.

python judge_stereo.py RUN CLIPS
"""

import sys
from pathlib import Path

import numpy as np
from judge import read_clips

import audiotrain


def main(run: Path, folder: Path) -> None:
    model = audiotrain.load(run)
    captions = sorted({clip.caption for clip in read_clips(folder, "test")})
    for channel, side in enumerate(["left", "right"]):
        sounds = model.generate([f"{caption}, on the {side}" for caption in captions], seed=0)
        decibels = 10 * np.log10(np.square(sounds).mean(2))
        margins = decibels[:, channel] - decibels[:, 1 - channel]
        louder = f"{(margins > 0).mean():.0%} of {len(margins)} are louder there"
        print(f"on the {side}: {louder}, by a median of {np.median(margins):.1f} dB")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
