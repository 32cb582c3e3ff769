"""Writing a corpus in AudioCraft's layout.

AudioCraft takes whole files only, and looks for a caption only in a JSON file beside the audio. Source data
is never written to, so a clip that needs such a file is linked into the output, and a segment is cut out.
"""

import json
import os
import shutil
from pathlib import Path

from audiotrain import audio, console
from audiotrain.corpus.clip import CAPTION_TAGS, Clip, Corpus
from audiotrain.errors import UserError
from audiotrain.files import write_text, writing

REQUIRED_BY_AUDIOCRAFT = ("title", "artist", "name", *CAPTION_TAGS)


def write_manifests(corpus: Corpus, out: Path) -> dict[Path, list[Clip]]:
    """Write `SPLIT/data.jsonl` for train, valid and any test clips, and return what each holds."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} already exists and is not an empty folder. Choose another name, or remove it.")
    written = {}
    with writing(out), console.progress("Writing", len(corpus.clips)) as advance:
        for split in ("train", "valid", "test"):
            clips, lines = corpus.part(split), []
            for number, clip in enumerate(clips):
                path = _place(clip, out / split / "audio" / f"{number:06d}_{Path(clip.path).name[-100:]}")
                record = {"path": path, "duration": clip.duration, "sample_rate": clip.sample_rate}
                lines.append(json.dumps(record | {"amplitude": None, "weight": clip.weight, "info_path": None}) + "\n")
                advance(1)
            if clips or split != "test":
                write_text(out / split / "data.jsonl", "".join(lines))
                written[out / split / "data.jsonl"] = clips
    return written


def _place(clip: Clip, target: Path) -> str:
    """The path to list for a clip."""
    segment = clip.start or clip.end is not None
    if not (segment or clip.text or clip.tags or clip.speaker):
        return clip.path
    target.parent.mkdir(parents=True, exist_ok=True)
    if segment:
        target = target.with_suffix(".flac")
        samples = audio.read(clip.path, clip.sample_rate, clip.start, round(clip.duration * clip.sample_rate))
        audio.write(target, samples, clip.sample_rate)
    else:
        try:
            os.symlink(clip.path, target)
        except OSError:  # Windows and some drives have no links.
            shutil.copyfile(clip.path, target)
    sidecar = dict.fromkeys(REQUIRED_BY_AUDIOCRAFT, "") | dict(clip.tags)
    target.with_suffix(".json").write_text(json.dumps(sidecar | {"description": clip.text, "speaker": clip.speaker}))
    return str(target)
