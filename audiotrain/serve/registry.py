"""The models, runs and datasets that a server offers. A request chooses among them by name, never by path."""

import gc
import itertools
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from audiotrain.checkpoints.audiocraft import LM_FILE
from audiotrain.checkpoints.folder import RunFolder
from audiotrain.checkpoints.loading import is_piper_voice, load
from audiotrain.checkpoints.reading import CheckpointChoice
from audiotrain.corpus.audio_info import stamp_of
from audiotrain.models.aligned_tts import AlignedTTSModel
from audiotrain.models.base import AudioLM
from audiotrain.models.tts import NothingToSay, TTSModel
from audiotrain.serve.data_api import Dataset, open_dataset
from audiotrain.serve.protocol import APIError, not_found
from audiotrain.text.lexicon import merge_lexicons, refuse_ipa
from audiotrain.utils import console
from audiotrain.utils.destinations import is_run, names_in, without_system_files
from audiotrain.utils.errors import UserError, first_line, listing, printable
from audiotrain.utils.hub import CONFIG_FILE

OPENAI_MODELS = ("tts-1", "gpt-4o-mini-tts")  # Names that start with these mean the default model.
CACHED_CHECKPOINTS = 3  # Of those requested as NAME@STEP, beside each run's default checkpoint.
RELOAD_WAIT_SECONDS = 1.0  # If a run's new checkpoint takes longer to load, requests get the old one meanwhile.
NO_CHECKPOINT = "It has saved no checkpoint yet."
IS_A_CODEC = "is a codec, which generates nothing. Serve a model that was trained on its tokens."


class FollowedRun:
    """A run's chosen checkpoint, which is loaded again when the choice changes, as it does while the run trains.

    A request in progress keeps the model that it began with. If a checkpoint cannot be loaded, the old model stays.
    """

    def __init__(self, folder: RunFolder, which: CheckpointChoice, load: Callable[[Path], AudioLM]) -> None:
        self.folder = folder
        self.model: AudioLM | None = None
        self.failure = NO_CHECKPOINT  # Why there is no model.
        self.loading_step = threading.Lock()  # Held while a checkpoint is loaded for NAME@STEP.
        self._which = which
        self._load = load
        self._lock = threading.Lock()
        self._loader: threading.Thread | None = None
        self._wait_until = 0.0
        self._seen = self._stamps()
        self._tried: object = None  # The chosen step and the stamps of the weights, at the last attempt to load.
        self._loaded: object = None  # The step and the stamp of the model's checkpoint.

    def current(self, wait_for_first: bool = False) -> AudioLM | None:
        """The model, after a look at the folder. `wait_for_first` waits for as long as a first model takes to load."""
        with self._lock:
            if not (self._loader and self._loader.is_alive()) and (stamps := self._stamps()) != self._seen:
                self._seen = stamps
                self._wait_until = time.monotonic() + RELOAD_WAIT_SECONDS
                self._loader = threading.Thread(target=self._follow, daemon=False)
                self._loader.start()
            loader = self._loader
        if loader:
            loader.join(None if wait_for_first and not self.model else self._wait_until - time.monotonic())
        return self.model

    def update(self) -> None:
        """Load the chosen checkpoint, unless it is loaded already or has failed as it is now."""
        stamps, base_stamp, _ = self._seen
        if not stamps:
            return
        step = self.folder.choose_step(self._which if self._which is not None else self.folder.best())
        if (step, stamps.get(step)) != self._loaded and (step, stamps, base_stamp) != self._tried:
            self._tried = step, stamps, base_stamp
            self.model = self._load(self.folder.path)
            loaded_step = self.model.origin["step"]  # Another step, if the chosen checkpoint is damaged.
            self._loaded = loaded_step, stamps.get(loaded_step)

    def fail(self, error: Exception) -> None:
        failure = " ".join(map(str, error.args)) if isinstance(error, UserError) else f"{first_line(error)}."
        if failure != self.failure:
            outcome = "keeps the checkpoint that it has" if self.model else "is not served until its files change"
            console.warn(f"{self.folder.path} {outcome}. {failure}")
        self.failure = failure

    def _follow(self) -> None:
        before = self._loaded
        try:
            with console.collect_warnings():  # Advice on choosing a checkpoint, which the start has given.
                self.update()
        except Exception as error:  # Such as running out of memory, which must not end the other models.
            self.fail(error)
        if self.model and self._loaded != before:
            gc.collect()  # The reference cycles of a failed request may still hold the old model.
            console.info(f"Loaded step {self.model.origin['step']:,} of {self.folder.path}")

    def _stamps(self) -> tuple[dict[int, bytes], bytes, bytes]:
        """Of each checkpoint, of a LoRA's base, and of the metrics, which say which checkpoint is the best."""
        folder = self.folder
        checkpoints = {step: stamp_of(folder.checkpoint(step)) for step in folder.steps()}
        return checkpoints, stamp_of(folder.base), stamp_of(folder.metrics)


class ModelRegistry:
    """Opens each of `sources` as a run, a model or a dataset.

    `solver` sets the limits for checking datasets, and `lexicon` is added to that of every speech model.
    """

    def __init__(
        self,
        sources: Sequence[str],
        load_options: Mapping[str, Any],
        solver: str | None = None,
        lexicon: Mapping[str, str] | None = None,
    ) -> None:
        self.runs: dict[str, RunFolder] = {}
        self.codec_runs: list[str] = []  # Among `runs`. They are shown on the page, and generate nothing.
        self.datasets: dict[str, Dataset] = {}
        self.opened_at = int(time.time())
        self._served: dict[str, AudioLM | FollowedRun] = {}  # In the order given.
        self._load_options = dict(load_options)
        self._lexicon = lexicon
        self._at_step = lru_cache(CACHED_CHECKPOINTS)(self._load_step)
        for source in sources:
            self._add(source, solver)
        self._start_runs(len(sources))
        for model in self.speech_models().values():
            if isinstance(model, AlignedTTSModel):  # So that no request waits the second that eSpeak takes to start.
                with console.collect_warnings(), suppress(NothingToSay):
                    list(model.play(model.take("Hello, 1.")))

    def __contains__(self, name: object) -> bool:
        return name in self._served

    def models(self) -> dict[str, AudioLM]:
        """The models that can be used now, by name and in the order given."""
        return {name: model for name in self._served if (model := self._current(name))}

    def speech_models(self) -> dict[str, TTSModel]:
        return {name: model for name, model in self.models().items() if isinstance(model, TTSModel)}

    def failures(self) -> dict[str, str]:
        """Why each run that has no model has none."""
        runs = self._followed_runs().items()
        return {name: run.failure for name, run in runs if not run.model}

    def is_default(self, name: str | None) -> bool:
        """Whether a request leaves the choice of model to the server, by giving no name or one of OpenAI's."""
        return not name or (name.startswith(OPENAI_MODELS) and name not in self and name.rpartition("@")[0] not in self)

    def resolve(self, name: str | None, makes: str) -> str:
        """`name`, or if that leaves the choice to the server, the name of the first model of its kind."""
        if name and not self.is_default(name):
            return name
        for wait_for_first in (False, True):
            for other in self._served:
                if (model := self._current(other, wait_for_first)) and model.makes == makes:
                    return other
        reasons = "".join(f" {other} cannot be used. {failure}" for other, failure in self.failures().items())
        reasons += "".join(f" {other} {IS_A_CODEC}" for other in self.codec_runs)
        raise APIError(404, f"This server has no model that makes {makes}.{reasons}", "model_not_found", "model")

    def model(self, name: str | None, makes: str | None = None) -> AudioLM:
        """A model by a name that `resolve` takes. `NAME@STEP` is one of a run's checkpoints."""
        name = self.resolve(name, makes or "speech")
        if name not in self and (name in self.codec_runs or name.rpartition("@")[0] in self.codec_runs):
            raise APIError(400, f"{name} {IS_A_CODEC}", param="model")
        model = self._current(name, wait_for_first=True) if name in self else self._checkpoint(name)
        if model is None:
            message = f"{name} cannot be used. {self._followed_runs()[name].failure}"
            raise APIError(503, message, "model_unavailable", "model")
        if makes and model.makes != makes:
            raise APIError(400, f"{name} makes {model.makes}. Ask for it at /v1/audio/{model.makes}.", param="model")
        return model

    def _current(self, name: str, wait_for_first: bool = False) -> AudioLM | None:
        served = self._served[name]
        return served.current(wait_for_first) if isinstance(served, FollowedRun) else served

    def _followed_runs(self) -> dict[str, FollowedRun]:
        return {name: served for name, served in self._served.items() if isinstance(served, FollowedRun)}

    def _checkpoint(self, name: str) -> AudioLM:
        run_name, _, step = name.rpartition("@")
        run = self._followed_runs().get(run_name)
        if run is None:
            raise not_found("model", name, self._served)
        own = run.current()
        if own and step == str(own.origin["step"]):
            return own
        steps = {str(step): step for step in run.folder.steps()}
        if step not in steps:
            raise not_found("checkpoint", step, steps, code="model_not_found")
        # The stamp is part of the cache key, since a run that resumes from an earlier step writes this one again.
        stamp = stamp_of(run.folder.checkpoint(steps[step]))
        with run.loading_step:
            return self._at_step(run_name, steps[step], stamp)

    def _load_step(self, name: str, step: int, stamp: bytes) -> AudioLM:
        return self._load(self.runs[name].path, checkpoint=step)

    def _load(self, source: str | Path, **changes: Any) -> AudioLM:
        model = load(source, **self._load_options | changes)
        if self._lexicon and isinstance(model, TTSModel):
            if not model.speaking.phonemes:
                refuse_ipa(self._lexicon, model.speaking.language)
            model.speaking = replace(model.speaking, lexicon=merge_lexicons(model.speaking.lexicon, self._lexicon))
        return model

    def _add(self, source: str, solver: str | None) -> None:
        path = Path(source).expanduser().absolute()  # Replies leave out the folders of absolute paths.
        stem = printable(Path(os.path.abspath(path)).name).removesuffix(".ckpt")
        candidates = (stem if number == 1 else f"{stem}-{number}" for number in itertools.count(1))
        taken = (*self._served, *self.runs, *self.datasets)
        name = next(candidate for candidate in candidates if candidate not in taken)
        if is_run(path) and RunFolder(path).read_codec().is_trained:
            self.runs[name] = RunFolder(path)
            self.codec_runs.append(name)
        elif is_run(path):
            self.runs[name] = RunFolder(path)
            self._served[name] = FollowedRun(self.runs[name], self._load_options.get("checkpoint"), self._load)
            if not self.runs[name].steps():
                console.warn(f"{source} has no checkpoint yet. It will be served once it has saved one.")
        elif (inside := without_system_files(names_in(path))) and all(is_run(path / inner) for inner in inside):
            runs = listing(os.path.join(source, inner) for inner in inside)
            raise UserError(f"{source} is a folder of runs. Name those to serve: {runs}.")
        elif _is_data(path) and not is_piper_voice(path):
            self.datasets[name] = open_dataset(path, solver)
        else:
            self._served[name] = self._load(source)

    def _start_runs(self, sources: int) -> None:
        """A run that cannot be loaded fails alone, unless that leaves nothing to serve."""
        errors: dict[FollowedRun, Exception] = {}
        for run in self._followed_runs().values():
            try:
                run.update()
            except (UserError, OSError) as error:
                errors[run] = error
        for run, failure in errors.items():
            if len(errors) == sources:
                raise failure
            run.fail(failure)


def _is_data(path: Path) -> bool:
    if path.is_dir():
        return not any((path / name).is_file() for name in (CONFIG_FILE, LM_FILE)) and path.name != "checkpoints"
    return path.is_file() and path.suffix not in (".ckpt", ".bin", ".safetensors")
