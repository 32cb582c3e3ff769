"""The models, runs and datasets that a server offers. A request chooses among them by name, never by path."""

import itertools
import os
import threading
import time
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from audiotrain.checkpoints.audiocraft import LM_FILE
from audiotrain.checkpoints.folder import RunFolder
from audiotrain.checkpoints.loading import load
from audiotrain.models.aligned_tts import AlignedTTSModel
from audiotrain.models.base import AudioLM
from audiotrain.serve.data_api import Dataset, open_dataset
from audiotrain.serve.protocol import APIError, not_found
from audiotrain.utils import console
from audiotrain.utils.destinations import is_run
from audiotrain.utils.errors import printable
from audiotrain.utils.hub import CONFIG_FILE

OPENAI_MODELS = ("tts-1", "gpt-4o-mini-tts")  # Names that start with these mean the default model.
CACHED_CHECKPOINTS = 3  # Of those requested as NAME@STEP, beside each run's default checkpoint.


class ModelRegistry:
    """Opens each of `sources` as a run, a model or a dataset. `solver` sets the limits for checking datasets."""

    def __init__(self, sources: Sequence[str], load_options: Mapping[str, Any], solver: str | None = None) -> None:
        self.runs: dict[str, RunFolder] = {}
        self.datasets: dict[str, Dataset] = {}
        self.opened_at = int(time.time())
        self._models: dict[str, AudioLM] = {}
        self._load_options = dict(load_options)
        self._loading = threading.Lock()
        self._at_step = lru_cache(CACHED_CHECKPOINTS)(self._load_step)
        for source in sources:
            self._add(source, solver)

    def models(self) -> dict[str, AudioLM]:
        """The models by name, in the order given. A run that has just saved its first checkpoint is loaded now."""
        for name, run in self.runs.items():
            if name not in self._models and run.steps():
                with self._loading:
                    model = self._models.get(name) or self._load(run.path)
                    self._models = self._models | {name: model}  # A copy, since other threads iterate over the old.
        return self._models

    def model(self, name: str | None, makes: str) -> AudioLM:
        """`NAME@STEP` is one of a run's checkpoints. No name, or one of OpenAI's, means the first of its kind."""
        models = self.models()
        if name not in models and (not name or name.startswith(OPENAI_MODELS)):
            name = next((other for other, model in models.items() if model.makes == makes), None)
            if name is None:
                raise APIError(404, f"This server has no model that makes {makes}.", "model_not_found", "model")
        assert name
        model = models.get(name) or self._checkpoint(name)
        if model.makes != makes:
            raise APIError(400, f"{name} makes {model.makes}. Ask for it at /v1/audio/{model.makes}.", param="model")
        return model

    def _checkpoint(self, name: str) -> AudioLM:
        run_name, _, step = name.rpartition("@")
        if run_name not in self.runs:
            raise not_found("model", name, self._models)
        steps = {str(step): step for step in self.runs[run_name].steps()}
        own = self._models.get(run_name)
        if own and step == str(own.origin["step"]):
            return own
        if step not in steps:
            raise not_found("checkpoint", step, steps, code="model_not_found")
        # The time is part of the cache key, since a run that resumes from an earlier step writes this one again.
        saved_at = self.runs[run_name].checkpoint(steps[step]).stat().st_mtime_ns
        with self._loading:
            return self._at_step(run_name, steps[step], saved_at)

    def _load_step(self, name: str, step: int, saved_at: int) -> AudioLM:
        return self._load(self.runs[name].path, checkpoint=step)

    def _load(self, source: str | Path, **changes: Any) -> AudioLM:
        return load(source, **self._load_options | changes)

    def _add(self, source: str, solver: str | None) -> None:
        path = Path(source).expanduser()
        stem = printable(Path(os.path.abspath(path)).name).removesuffix(".ckpt")
        taken = {*self._models, *self.runs, *self.datasets}
        candidates = (stem if number == 1 else f"{stem}-{number}" for number in itertools.count(1))
        name = next(candidate for candidate in candidates if candidate not in taken)
        if is_run(path):
            self.runs[name] = RunFolder(path)
            if not self.runs[name].steps():
                console.warn(f"{source} has no checkpoint yet. It will be served once it has saved one.")
                return
        elif _is_data(path):
            self.datasets[name] = open_dataset(path, solver)
            return
        model = self._models[name] = self._load(source)
        if isinstance(model, AlignedTTSModel):  # So that no request waits the second that eSpeak takes to start.
            with console.collect_warnings():
                list(model.play(model.take("Hello, 1.")))


def _is_data(path: Path) -> bool:
    if path.is_dir():
        return not any((path / name).is_file() for name in (CONFIG_FILE, LM_FILE)) and path.name != "checkpoints"
    return path.is_file() and path.suffix not in (".ckpt", ".bin", ".safetensors")
