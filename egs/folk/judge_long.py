"""Do key and tempo last? The model plays each caption of a split for a minute, ten times what it was trained on.

python judge_long.py RUN CLIPS [SPLIT]
"""

import sys
from pathlib import Path

from judge import read_clips
from render import RATE

import audiotrain
from audiotrain.metrics import musical

SECONDS = 60
JUDGED = 10 * RATE


def main(run: Path, folder: Path, split: str = "test") -> None:
    model = audiotrain.load(run)
    captions = sorted({clip.caption for clip in read_clips(folder, split)})
    tokens = model.generate_tokens(captions, duration=SECONDS, seed=0)
    sounds = [model.to_audio(row) for row in tokens]
    print(f"{'':12}{'clips':>6}{'key':>8}{'tempo':>8}")
    for title, part in {"first 10 s": slice(JUDGED), "last 10 s": slice(-JUDGED, None)}.items():
        shares = musical.matches(captions, [sound[part] for sound in sounds], RATE)
        print(f"{title:12}{len(sounds):6}{shares['key']:8.0%}{shares['tempo']:8.0%}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), *sys.argv[3:])
