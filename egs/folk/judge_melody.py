"""Does the model play the tune that it is given? The test clips' tunes were never trained on.

    python judge_melody.py RUN CLIPS

Agreement is the share of 128 ms steps whose strongest pitch class is the real clip's. The control has the same
caption, and is given another clip's tune in that key.
"""

import sys
from pathlib import Path

import numpy as np
from judge import Clip, read_clips, round_trips
from render import RATE

import audiotrain
from audiotrain import audio
from audiotrain.codec import chroma


def another_in_its_key(clip: Clip, clips: list[Clip], rng: np.random.Generator) -> Clip:
    others = [other for other in clips if other.key == clip.key and other != clip]
    return others[rng.integers(len(others))]


def main(run: Path, folder: Path) -> None:
    model = audiotrain.load(run)
    clips = read_clips(folder, "test")[::2]  # One for each caption.
    real = [audio.read(clip.path, RATE) for clip in clips]
    rng = np.random.default_rng(0)
    rows = {
        "codec round trip": round_trips(model, real),
        "generated": [model.generate(clip.caption, melody=clip.path, seed=0) for clip in clips],
        "control, given another tune": [
            model.generate(clip.caption, melody=another_in_its_key(clip, clips, rng).path, seed=0) for clip in clips
        ],
    }
    tunes = [chroma.chroma_of([sound]) for sound in real]
    for title, sounds in rows.items():
        shares = [chroma.agreement(tune, chroma.chroma_of([sound])) for tune, sound in zip(tunes, sounds, strict=True)]
        print(f"{title:32}{len(shares):6}{np.mean(shares):8.1%}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
