"""The settings in which runs differ, and which of those make their losses incomparable."""

import os
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from audiotrain.checkpoints import history
from audiotrain.checkpoints.folder import RunFolder, is_run, runs_under
from audiotrain.checkpoints.reading import Which, parse_which
from audiotrain.checkpoints.scores import flat_scores
from audiotrain.metrics.base import method
from audiotrain.report.comparison import ComparedRun, Comparison
from audiotrain.utils.errors import UserError, listing
from audiotrain.utils.files import StrPath

Config = dict[str, Any]

ABSENT = object()  # The value of a key that a run's config lacks.
INHERITED = "inherited"  # A stored config has this where the model that `init_from` names decides.
# Validation loss is per token of one codec, on certain excerpts of certain clips.
CODEC_KEYS = ("codec.", "compression_model_checkpoint", "sample_rate")
DATA_KEYS = ("datasource.", "dataset.segment_duration", "dataset.valid.")
NOT_DATA_KEYS = ("datasource.allow_change", "datasource.max_dropped", "datasource.generate", "datasource.evaluate")


def differing_settings(configs: Sequence[Config]) -> dict[str, list[Any]]:
    """Each dotted key that tells the runs apart, with every run's value. A key that a run lacks counts as null."""
    keys: dict[str, None] = {}
    for config in configs:
        keys |= dict.fromkeys(_dotted_keys(config))
    columns = {key: [_value(config, key) for config in configs] for key in keys}

    differing = {}
    for key, values in columns.items():
        shown = [None if value is ABSENT else value for value in values]
        if key == "run_dir" or _all_equal([value for value in shown if value != INHERITED]):
            continue
        is_section = any(isinstance(value, dict) for value in values)  # Its own keys say how it differs.
        if not is_section and not _adds_nothing(key, columns):
            differing[key] = shown
    return differing


def _codec_keys(keys: Sequence[str]) -> list[str]:
    return [key for key in keys if key.startswith(CODEC_KEYS)]


def _data_keys(keys: Sequence[str]) -> list[str]:
    return [key for key in keys if key.startswith(DATA_KEYS) and key not in NOT_DATA_KEYS]


def _dotted_keys(config: Config, prefix: str = "") -> Iterator[str]:
    for name, value in config.items():
        if isinstance(value, dict):
            yield from _dotted_keys(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}"


def _value(config: Config, key: str) -> Any:
    """A run's value for a dotted key. Every key within a section that is set to null is null."""
    value: Any = config
    for name in key.split("."):
        if value is None:
            return None
        if not isinstance(value, dict) or name not in value:
            return ABSENT
        value = value[name]
    if key.endswith("_target_") and str(value).startswith("audiotrain."):
        return _without_modules(value)
    return value


def _without_modules(target: str) -> str:
    """One of our classes by its name alone, since its module may differ between releases."""
    parts = target.split(".")
    while len(parts) > 1 and parts[0].islower():
        del parts[0]
    return f"audiotrain's {'.'.join(parts)}"


def _adds_nothing(key: str, columns: dict[str, list[Any]]) -> bool:
    """Whether this is an argument of a built-in callback that repeats another key, or that only some releases have."""
    if not key.startswith("callbacks."):
        return False
    callback = key.split(".")[1]
    targets = columns.get(f"callbacks.{callback}._target_", [])
    if not any(str(target).startswith("audiotrain's") for target in targets):
        return False

    runs = [run for run, value in enumerate(columns[key]) if value is not ABSENT]
    values = [columns[key][run] for run in runs]
    if _all_equal(values):
        return True
    others = [column for other, column in columns.items() if not other.startswith("callbacks.")]
    return any(values == [column[run] for run in runs] for column in others)


def _all_equal(values: Sequence[Any]) -> bool:
    return all(value == values[0] for value in values)


NUMBER = re.compile(r"(\d+(?:\.\d+)?(?:e-?\d+)?)")
MAX_LISTED_KEYS = 3


def compare(*runs: StrPath | Iterable[StrPath], checkpoint: Which = None) -> Comparison:
    """The settings in which runs differ, beside their metrics. Print the result, or read its `runs`.

    Give runs, a list of them, or a folder such as a sweep's, which stands for all the runs under it. The metrics
    are the latest logged, or those as of `checkpoint`: "best", "last" or a step. A run that has no such checkpoint
    is shown without metrics, and with a warning.
    """
    which = parse_which(checkpoint)
    folders = _find_runs(runs)
    settings = differing_settings([folder.read_config() for folder in folders])
    steps, warnings = _steps_to_show(folders, which)

    compared = []
    methods = []
    on_text_files = []
    for index, (name, folder) in enumerate(zip(_short_names(folders), folders, strict=True)):
        evaluation = folder.newest_evaluation(steps[index])
        if evaluation:
            methods.append(method(evaluation))
            if "text_file" in evaluation:
                on_text_files.append(f"{name} ({evaluation['text_file']['name']})")
        compared.append(
            ComparedRun(
                name=name,
                path=str(folder.path.absolute()),
                settings={key: values[index] for key, values in settings.items()},
                metrics=_metrics(folder, steps[index], evaluation),
                scores=_model_scores(evaluation),
            )
        )

    warnings += _loss_warnings(folders, list(settings))
    if on_text_files:
        warnings.append(
            f"these runs' scores are on a text file, and not on held-out texts: {', '.join(on_text_files)}."
        )
    if len(set(methods)) > 1:
        ways = " / ".join(dict.fromkeys(methods))
        warnings.append(f"the evaluations were made in different ways, so their scores are not comparable: {ways}.")
    return Comparison(compared, warnings)


def _find_runs(arguments: Sequence[StrPath | Iterable[StrPath]]) -> list[RunFolder]:
    given: list[StrPath] = []
    for argument in arguments:
        if isinstance(argument, str | os.PathLike):
            given.append(argument)
        else:
            given.extend(argument)
    if not given:
        raise UserError("There is nothing to compare. Give run folders, or a folder that holds some.")

    found: dict[Path, RunFolder] = {}
    for name in given:
        for path in _runs_meant(Path(name).expanduser(), alone=len(given) == 1):
            found.setdefault(path.resolve(), RunFolder.existing(path))
    return list(found.values())


def _runs_meant(path: Path, alone: bool) -> list[Path]:
    """A sweep's folder can be a run itself. Beside other arguments, it then stands only for that run."""
    if is_run(path) and not alone:
        return [path]
    below = sorted(runs_under(path), key=_numeric_order)
    if is_run(path) or not below:
        return [path, *below]
    return below


def _numeric_order(path: Path) -> list[str | float]:
    """Sorts dim-64 before dim-128. Splitting leaves the numbers at the odd places."""
    pieces = NUMBER.split(str(path))
    return [float(piece) if place % 2 else piece for place, piece in enumerate(pieces)]


def _short_names(folders: Sequence[RunFolder]) -> list[str]:
    """Each run's path, without the folders that all of them share."""
    paths = [Path(os.path.abspath(folder.path)) for folder in folders]
    shared = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(shared)) for path in paths]


def _steps_to_show(folders: Sequence[RunFolder], which: Which) -> tuple[list[int | None], list[str]]:
    """Each run's step, and a warning for each run that lacks the checkpoint. None stands for all that is logged."""
    if which is None:
        return [None for _ in folders], []
    steps: list[int | None] = []
    warnings = []
    for folder in folders:
        try:
            steps.append(folder.choose_step(which))
        except UserError as error:
            steps.append(0)  # Nothing is logged by then.
            warnings.append(str(error))
    if len(warnings) == len(folders):
        raise UserError(warnings[0])
    return steps, warnings


def _metrics(folder: RunFolder, step: int | None, evaluation: dict[str, Any] | None) -> dict[str, float | None]:
    records = history.up_to(folder.records(), step)
    if step is None:
        step = max([*folder.steps(), *(record["step"] for record in records)], default=0)
    training = history.by_step(records, history.TRAINING_LOSS)
    validation = history.validation_losses(records)
    step_times = history.by_step(records, "time/step").values()
    return {
        "step": step or None,
        "train_loss": _latest(training),
        "valid_loss": _latest(validation),
        "best_valid_loss": min(validation.values(), default=None),
        "best_step": history.best_step(validation, among=validation),
        "step_seconds": statistics.median(step_times) if step_times else None,
        "evaluated_step": evaluation["step"] if evaluation else None,
    }


def _latest(values: dict[int, float]) -> float | None:
    return values[max(values)] if values else None


def _model_scores(evaluation: dict[str, Any] | None) -> dict[str, float]:
    if evaluation is None:
        return {}
    scores = flat_scores(evaluation)
    own = {name.removeprefix("model/"): score for name, score in scores.items() if name.startswith("model/")}
    # A model finds its own samples likely however poor it is, so its perplexity is taken on the real audio.
    return {name: scores.get(f"real/{name}", score) if "perplexity" in name else score for name, score in own.items()}


def _loss_warnings(folders: Sequence[RunFolder], keys: list[str]) -> list[str]:
    """Why the validation losses cannot be compared, if they cannot."""
    warnings = []
    codec_keys = listing(_codec_keys(keys), MAX_LISTED_KEYS)
    if codec_keys:
        warnings.append(f"the runs have different codecs ({codec_keys}), so their losses are not comparable.")
    elif "init_from" in keys:
        warnings.append("init_from decides a run's codec, and losses are comparable only where that is the same.")

    data_keys = listing(_data_keys(keys), MAX_LISTED_KEYS)
    reports = [folder.read_data_report() for folder in folders]
    overviews = {tuple(report["overview"]) for report in reports if report}
    if len(overviews) > 1:
        cause = data_keys or "its files changed between them"
        warnings.append(f"the runs have different data ({cause}), so their losses are not comparable.")
    elif data_keys:
        warnings.append(f"the runs differ in {data_keys}, so their losses may be on different audio.")
    return warnings
