"""The report's audio: for each prompt, the real clip, its round trip and the model's samples as it trains."""

import base64
import io
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
from PIL import Image

from audiotrain import audio
from audiotrain.checkpoints.folder import RunFolder
from audiotrain.checkpoints.samples import Reference, Sample
from audiotrain.report import pictures
from audiotrain.utils import console

# These keep the page small enough to send.
MAX_STEPS = 5
MAX_PROMPTS = 8
MAX_SECONDS = 30
RATE = 32000
PICTURE_SIZE = (400, 200)
JPEG_QUALITY = 85


class Player(NamedTuple):
    """A sound and its spectrogram, in base64."""

    label: str
    mp3: str
    jpeg: str


class PromptRow(NamedTuple):
    title: str
    references: list[Player]
    samples: list[Player]


def prompt_rows(run: RunFolder, last_step: int | None = None) -> list[PromptRow]:
    rows = []
    for (number, prompt, reference), samples in samples_by_prompt(run, last_step).items():
        references = {"Real audio": reference.real, "Codec round trip": reference.round_trip} if reference else {}
        generated = {f"Step {sample.step:,}": sample.path for sample in samples}
        row = PromptRow(f"{number + 1}. {prompt}", _players(references), _players(generated))
        if row.samples:
            rows.append(row)
    return rows


def samples_by_prompt(
    run: RunFolder, last_step: int | None = None
) -> dict[tuple[int, str, Reference | None], list[Sample]]:
    """By number, text and clip. A prompt that changes when the run resumes is another one."""
    grouped = defaultdict(list)
    for step in _steps_to_show(run, last_step):
        for sample in run.sample_files.at(step)[:MAX_PROMPTS]:
            reference = run.references.find(sample)
            grouped[sample.number, sample.prompt, reference].append(sample)
    return grouped


def _steps_to_show(run: RunFolder, last_step: int | None) -> list[int]:
    """Spread evenly from the first step with samples to the last."""
    steps = [step for step in run.sample_files.steps() if last_step is None or step <= last_step]
    if len(steps) <= MAX_STEPS:
        return steps
    return [steps[round(place)] for place in np.linspace(0, len(steps) - 1, MAX_STEPS)]


def _players(files: dict[str, Path]) -> list[Player]:
    players = []
    for label, path in files.items():
        try:
            sound = audio.read(path, RATE, samples=MAX_SECONDS * RATE, channels=2)
        except audio.AudioError as error:
            console.carry_on(error, f"a sample is left out. {error}")
        else:
            players.append(Player(label, _mp3(sound), _spectrogram(audio.mixed_down(sound))))
    return players


def _mp3(sound: np.ndarray) -> str:
    file = io.BytesIO()
    is_mono = np.array_equal(*sound)
    soundfile.write(file, sound[0] if is_mono else sound.T, RATE, format="MP3")
    return base64.b64encode(file.getvalue()).decode()


def _spectrogram(sound: np.ndarray) -> str:
    file = io.BytesIO()
    picture = Image.fromarray(pictures.spectrograms([sound], RATE))
    picture.resize(PICTURE_SIZE).save(file, "JPEG", quality=JPEG_QUALITY)
    return base64.b64encode(file.getvalue()).decode()
