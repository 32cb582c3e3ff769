"""Writing a corpus in AudioCraft's layout.

AudioCraft takes whole files only, and looks for a caption only in a JSON file beside the audio. Source data
is never written to, so a clip that needs such a file is linked into the output, and a segment is cut out.
"""

import json
from pathlib import Path

from audiotrain import audio
from audiotrain.corpus.clip import CAPTION_TAGS, SPLIT_NAMES, Clip, Corpus
from audiotrain.corpus.fields import TIME_NAME
from audiotrain.utils import console
from audiotrain.utils.destinations import check_new_folder
from audiotrain.utils.files import link, write_text, writing

REQUIRED_BY_AUDIOCRAFT = ("title", "artist", "name", *CAPTION_TAGS)
MAX_NAME_CHARACTERS = 100


def write_manifests(corpus: Corpus, out: Path) -> dict[Path, list[Clip]]:
    """Write `SPLIT/data.jsonl` for train, valid and any test clips, and return what each holds."""
    check_new_folder(out)
    written = {}
    with writing(out), console.progress("Writing", len(corpus.clips)) as advance, audio.reading_forward():
        for split in SPLIT_NAMES:
            clips = list(corpus.part(split))
            if split == "test" and not clips:
                continue
            lines = []
            for number, clip in enumerate(clips):
                path = _place_audio(clip, out / split / "audio", number)
                lines.append(_manifest_line(clip, path))
                advance(1)
            manifest = out / split / "data.jsonl"
            write_text(manifest, "".join(lines))
            written[manifest] = clips
    return written


def _manifest_line(clip: Clip, path: str) -> str:
    record = {
        "path": path,
        "duration": clip.duration,
        "sample_rate": clip.sample_rate,
        "amplitude": None,
        "weight": clip.weight,
        "info_path": None,
    }
    return json.dumps(record) + "\n"


def _place_audio(clip: Clip, folder: Path, number: int) -> str:
    """Put a clip and its sidecar into `folder` if AudioCraft needs that, and return the path to list."""
    is_described = clip.text or clip.tags or clip.speaker
    with audio.decode(clip.ref) as source:
        channels = 1 if clip.channel is not None else min(source.channels, 2)
        is_corrected = clip.channel is not None or source.gain != 1 or source.stated_frames
    needs_cutting = clip.is_segment or is_corrected or clip.member is not None
    if not (needs_cutting or is_described):
        return clip.path
    name = Path(clip.member.shard if clip.member else clip.path).name[-MAX_NAME_CHARACTERS:]
    target = folder / f"{number:06d}_{name}"
    if needs_cutting:
        target = target.with_suffix(".flac")
        audio.write(target, clip.read(clip.sample_rate, channels=channels), clip.sample_rate)
    else:
        link(clip.path, target)
    _write_sidecar(clip, target.with_suffix(".json"))
    return str(target)


def _write_sidecar(clip: Clip, path: Path) -> None:
    sidecar = dict.fromkeys(REQUIRED_BY_AUDIOCRAFT, "")
    # A segment's file holds only the segment, so times among its tags would cut it a second time.
    sidecar |= {name: value for name, value in clip.tags.items() if not (clip.is_segment and TIME_NAME.fullmatch(name))}
    text_field = "text" if "description" in clip.tags else "description"  # Speech may describe its voice too.
    sidecar |= {text_field: clip.text, "speaker": clip.speaker}
    write_text(path, json.dumps(sidecar))
