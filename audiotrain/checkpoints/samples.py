"""The audio that a run keeps: the model's samples, and the real clips that their prompts come from."""

import hashlib
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from audiotrain import audio
from audiotrain.checkpoints import history, names
from audiotrain.utils import console
from audiotrain.utils.files import delete, write_text
from audiotrain.utils.ours import AUDIO_COMMENT

CLIP = re.compile("[0-9a-f]{16}")
REFERENCE_FILE = re.compile(rf"{CLIP.pattern}_(real|round_trip)\.wav")


class Sample(NamedTuple):
    """What the model made of one prompt at one step."""

    step: int
    number: int
    prompt: str
    path: Path


class Reference(NamedTuple):
    """The files of a real clip and of its round trip through the codec."""

    real: Path
    round_trip: Path


class SampleFiles:
    """A folder for each step, which holds NUMBER.wav and NUMBER.txt for each prompt."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def write(self, step: int, number: int, prompt: str, samples: np.ndarray, rate: int) -> None:
        path = self.folder / names.step_name(step) / f"{number:04d}.wav"
        audio.write(path, samples, rate, comment=AUDIO_COMMENT, overwrite=True)
        write_text(path.with_suffix(".txt"), prompt + "\n")

    def steps(self) -> list[int]:
        steps = []
        for folder in self.folder.glob("step_[0-9]*"):
            step = names.step_of(folder)
            if folder.name == names.step_name(step):
                steps.append(step)
            else:
                console.warn_once(f"{folder} is not one of the run's own, and is passed over.")
        return sorted(steps)

    def at(self, step: int) -> list[Sample]:
        samples = []
        for text_file in sorted(self.folder.glob(f"{names.step_name(step)}/*.txt")):
            if text_file.stem.isdecimal():
                prompt = text_file.read_text(encoding="utf-8", errors="replace").strip()
                samples.append(Sample(step, int(text_file.stem), prompt, text_file.with_suffix(".wav")))
        return samples


class ReferenceFiles:
    """Each clip is stored once, named by its content. An index says which prompt had it from which step.

    The index is what keeps a sample beside the right clip when a resumed run has other prompts.
    """

    def __init__(self, folder: Path, samples: SampleFiles) -> None:
        self.folder = folder
        self._samples = samples
        self._index = folder / "index.jsonl"

    def write(self, step: int, number: int, real: np.ndarray, round_trip: np.ndarray, rate: int) -> None:
        clip = hashlib.sha256(real.tobytes()).hexdigest()[:16]
        files = self._files(clip)
        if not files.real.exists():
            audio.write(files.real, real, rate, overwrite=True)
        if not files.round_trip.exists():
            audio.write(files.round_trip, round_trip, rate, overwrite=True)
        history.append_record(self._index, {"step": step, "number": number, "clip": clip})

    def find(self, sample: Sample) -> Reference | None:
        """The clip that a sample's prompt came from, if it came from one."""
        entries = history.up_to(history.read_records(self._index, _names_a_clip), sample.step)
        entries = [entry for entry in entries if entry["number"] == sample.number]
        if not entries:
            return None
        latest = entries[-1]
        prompts_then = {other.number: other.prompt for other in self._samples.at(latest["step"])}
        if prompts_then.get(sample.number) != sample.prompt:
            return None
        return self._files(latest["clip"])

    def rewind(self, step: int) -> None:
        """Forget the clips of later steps. A run that starts again may have another codec."""
        if not self._index.exists():
            return
        history.truncate(self._index, step, _names_a_clip)
        in_use: set[Path] = set()
        for entry in history.read_records(self._index, _names_a_clip):
            in_use.update(self._files(entry["clip"]))
        for path in self.folder.iterdir():
            if REFERENCE_FILE.fullmatch(path.name) and path not in in_use:
                delete(path)

    def _files(self, clip: str) -> Reference:
        return Reference(self.folder / f"{clip}_real.wav", self.folder / f"{clip}_round_trip.wav")


def _names_a_clip(entry: history.Record) -> bool:
    return "number" in entry and CLIP.fullmatch(str(entry.get("clip"))) is not None
