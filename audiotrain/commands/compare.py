"""`compare`: runs side by side, and averaged over seeds. That reads only the runs' folders, with no torch."""

import json
import os
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from audiotrain import migrate
from audiotrain.checkpoints import history
from audiotrain.checkpoints.folder import RunCodec, RunFolder, is_run, runs_under
from audiotrain.checkpoints.history import flat_scores
from audiotrain.checkpoints.reading import CheckpointChoice, parse_which
from audiotrain.config.keys import INHERITED, TARGET, flatten, is_our_target
from audiotrain.metrics.base import method
from audiotrain.report.comparison import CodecComparison, ComparedRun, Comparison, SeedGroup
from audiotrain.utils.errors import UserError, listing
from audiotrain.utils.files import StrPath
from audiotrain.utils.registry import PlugIns

if TYPE_CHECKING:
    from audiotrain.codec.base import Codec

NUMBER = re.compile(r"(\d+(?:\.\d+)?(?:e-?\d+)?)")
MAX_LISTED_KEYS = 3
FOR_CODECS = "To compare codecs, add the audio to score them on: --dset PATH."
ABSENT = object()  # The value of a key that a run's config lacks.
# A validation loss is per token of one codec, on fixed excerpts of fixed clips. These keys change the codec or clips.
CODEC_KEYS = ("codec.", "compression_model_checkpoint", "sample_rate")
# These change what the loss of a run that trains a codec is made of.
CODEC_LOSS_KEYS = ("losses.", "model._target_", "sample_rate", "init_from")
DATA_KEYS = ("datasource.", "dataset.segment_duration", "dataset.valid.")
NOT_DATA_KEYS = ("datasource.allow_change", "datasource.max_dropped", "datasource.generate", "datasource.evaluate")


@dataclass
class _Run:
    """A run's row in the comparison, with what decides whether the run can be compared and averaged with others."""

    row: ComparedRun
    config: dict[str, Any]  # With dotted keys.
    last_step: int  # Where training stopped, whichever checkpoint is shown.
    validation_metric: str
    evaluation: dict[str, Any] | None
    data_overview: tuple[str, ...]
    data_digests: tuple[str, ...]  # One for each dataset that the run has had. Earlier releases stored none.
    codec: RunCodec


def compare(
    *runs: "StrPath | Codec | Iterable[StrPath | Codec]",
    checkpoint: CheckpointChoice = None,
    dset: StrPath | Sequence[StrPath] | None = None,
    overrides: Mapping[str, Any] | Sequence[str] | None = None,
    task: str | None = None,
    asr: str | None = None,
    metrics: Sequence[str] | None = None,
    limit: int = 200,
    device: str = "auto",
    plugins: PlugIns = None,
) -> Comparison | CodecComparison:
    """Compare runs' settings and metrics. Print the result, or read its `runs`, `groups` and `warnings`.

    Give run folders, a list of them, or a folder such as a sweep's, which stands for all the runs under it. The
    metrics are the latest logged, or those as of `checkpoint`: "best", "last" or a step. A run without that checkpoint
    is shown without metrics, and with a warning.

    Runs that differ only in `seed` form a group, which has each metric's mean and its 95% confidence interval.

    With `dset`, the arguments are codecs, as `evaluate` takes them, and the other options are those of `evaluate`. All
    are scored on the same excerpts, and the result maps each codec's name to its evaluation. An argument such as
    "codec.codebooks=32" applies to the codec before it.
    """
    which = parse_which(checkpoint)
    given: list[Any] = []
    for argument in runs:
        given += argument if isinstance(argument, Iterable) and not isinstance(argument, str) else [argument]
    if not given:
        raise UserError("There is nothing to compare. Give run folders, or a folder that holds some.")
    if dset:
        from audiotrain.commands.evaluate_codecs import compare_codecs

        return compare_codecs(given, dset, overrides, which, task, asr, metrics, limit, device, plugins)
    if overrides or task or asr or metrics or plugins or (limit, device) != (200, "auto"):
        raise UserError("Those options are for scoring codecs, which needs audio. Add --dset PATH, or leave them out.")

    folders = _find_runs(given)
    configs = [_flat_config(folder) for folder in folders]
    settings = _differing_settings(configs)
    steps, warnings = _steps_to_show(folders, which)
    compared = []
    for index, name in enumerate(_short_names(folders)):
        own_settings = {key: values[index] for key, values in settings.items()}
        compared.append(_read_run(name, folders[index], configs[index], own_settings, steps[index]))

    warnings += _loss_warnings(compared, list(settings)) + _score_warnings(compared)
    groups = _seed_groups(compared, which, warnings)
    return Comparison([run.row for run in compared], warnings, groups)


# Finding and reading the runs.


def _find_runs(given: Sequence[Any]) -> list[RunFolder]:
    found: dict[Path, RunFolder] = {}
    for name in given:
        if not isinstance(name, str | os.PathLike):
            raise UserError(f"A {type(name).__name__} is not a run folder.", FOR_CODECS)
        path = Path(name).expanduser()
        # A run can have a sweep inside it. Next to other arguments, its folder stands only for the run itself.
        below = [] if is_run(path) and len(given) > 1 else sorted(runs_under(path), key=_numeric_order)
        for run in [path, *below] if is_run(path) or not below else below:
            try:
                found.setdefault(run.resolve(), RunFolder.existing(run))
            except UserError as error:
                raise UserError(*error.args, FOR_CODECS) from error
    return list(found.values())


def _numeric_order(path: Path) -> list[str | float]:
    """A sort key that puts dim-64 before dim-128. Splitting leaves the numbers at the odd indices."""
    return [float(part) if index % 2 else part for index, part in enumerate(NUMBER.split(str(path)))]


def _short_names(folders: Sequence[RunFolder]) -> list[str]:
    """Each run's path, without the parent folders that all runs share."""
    paths = [Path(os.path.abspath(folder.path)) for folder in folders]
    shared = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(shared)) for path in paths]


def _steps_to_show(folders: Sequence[RunFolder], which: CheckpointChoice) -> tuple[list[int | None], list[str]]:
    """Each run's step, or None for the whole run, and a warning for each run that lacks the checkpoint."""
    steps: list[int | None] = []
    warnings = []
    for folder in folders:
        try:
            steps.append(None if which is None else folder.choose_step(which))
        except UserError as error:
            steps.append(0)  # Nothing is logged at step 0, so the run shows no metrics.
            warnings.append(str(error))
    if len(warnings) == len(folders):
        raise UserError(warnings[0])
    return steps, warnings


def _read_run(name: str, folder: RunFolder, config: dict[str, Any], settings: dict[str, Any], step: int | None) -> _Run:
    all_records = list(folder.records())
    last_step = max([*folder.steps(), *(record["step"] for record in all_records)], default=0)
    records = history.up_to(all_records, step)
    evaluation = folder.newest_evaluation(step)
    validation = history.validation_losses(records)
    step_times = history.by_step(records, "time/step").values()
    metrics = {
        "step": (last_step if step is None else step) or None,
        "train_loss": _latest(history.by_step(records, history.loss_name(records, "train"))),
        "valid_loss": _latest(validation),
        "best_valid_loss": min(validation.values(), default=None),
        "best_step": history.best_step(validation, among=validation),
        "step_seconds": statistics.median(step_times) if step_times else None,
        "evaluated_step": evaluation["step"] if evaluation else None,
    }
    standard = (history.VALIDATION_LOSS, history.VALIDATION_ERROR, "valid/loss")
    for record in history.since_restart(records):  # A solver's own validation metrics, each at its latest value.
        metrics |= {key: value for key, value in record.items() if key.startswith("valid/") and key not in standard}

    return _Run(
        ComparedRun(name, str(folder.path.absolute()), settings, metrics, _own_scores(evaluation)),
        config,
        last_step,
        history.validation_metric(records),
        evaluation,
        data_overview=tuple((folder.read_data_report() or {}).get("overview", ())),
        data_digests=tuple(sorted(path.name for path in folder.clip_lists.glob("[!.]*.gz"))),
        codec=folder.read_codec(),
    )


def _latest(values: dict[int, float]) -> float | None:
    return values[max(values)] if values else None


def _own_scores(evaluation: dict[str, Any] | None) -> dict[str, float]:
    if not evaluation:
        return {}
    scores, prefix = flat_scores(evaluation), f"{history.judged_row(evaluation)}/"
    own = {name.removeprefix(prefix): score for name, score in scores.items() if name.startswith(prefix)}
    # Even a poor model finds its own samples likely, so perplexity is taken from the real audio.
    return {name: scores.get(f"real/{name}", score) if "perplexity" in name else score for name, score in own.items()}


# The settings that differ.


def _flat_config(folder: RunFolder) -> dict[str, Any]:
    """Built-in classes are known by name alone, since their modules differ between releases."""
    flat = flatten(migrate.without_class_paths(folder.read_config()))
    for key, value in flat.items():
        if key.endswith(TARGET) and is_our_target(value):
            flat[key] = "audiotrain's " + re.sub(r"^([a-z_0-9]+\.)+", "", value)
    return flat


def _differing_settings(configs: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    """Each key that differs between flattened configs, with every run's value. A missing key counts as None."""
    keys = dict.fromkeys(key for config in configs for key in config if key != "run_dir")
    columns = {key: [_value(config, key) for config in configs] for key in keys}
    differing = {}
    for key, values in columns.items():
        shown = [None if value is ABSENT else value for value in values]
        if not _all_equal([value for value in shown if value != INHERITED]) and not _is_redundant(key, columns):
            differing[key] = shown
    return differing


def _value(config: dict[str, Any], key: str) -> Any:
    """A key's value. Within a section that is set to null, every key is None and not ABSENT."""
    if key in config:
        return config[key]
    sections = (key[: dot.start()] for dot in re.finditer(r"\.", key))
    return None if any(config.get(section, ABSENT) is None for section in sections) else ABSENT


def _is_redundant(key: str, columns: dict[str, list[Any]]) -> bool:
    """Whether a key is a built-in callback's argument that repeats another key, or that only some releases have."""
    callback = re.match(r"callbacks\.[^.]+", key)
    targets = columns.get(f"{callback[0]}._target_", []) if callback else []
    if not any(str(target).startswith("audiotrain's") for target in targets):
        return False
    runs = [run for run, value in enumerate(columns[key]) if value is not ABSENT]
    values = [columns[key][run] for run in runs]
    others = (column for other, column in columns.items() if not other.startswith("callbacks."))
    return _all_equal(values) or any(values == [column[run] for run in runs] for column in others)


def _all_equal(values: Sequence[Any]) -> bool:
    return all(value == values[0] for value in values[1:])


# What cannot be compared.


def _loss_warnings(runs: Sequence[_Run], keys: list[str]) -> list[str]:
    warnings = _codec_warnings(runs, keys)
    data_keys = listing(
        [key for key in keys if key.startswith(DATA_KEYS) and key not in NOT_DATA_KEYS], MAX_LISTED_KEYS
    )
    if len(_split_by_data(runs)) > 1:
        cause = data_keys or "the files changed between the runs"
        warnings.append(f"the runs have different data ({cause}), so their losses are not comparable.")
    elif data_keys:
        warnings.append(f"the runs differ in {data_keys}, so their losses may be on different audio.")

    metrics = sorted({run.validation_metric for run in runs if run.row.metrics["valid_loss"] is not None})
    if len(metrics) > 1:
        warnings.append(f"the runs' validation losses are different metrics ({listing(metrics)}), and not comparable.")
    return warnings


def _codec_warnings(runs: Sequence[_Run], keys: list[str]) -> list[str]:
    def among_keys(prefixes: tuple[str, ...]) -> str:
        return listing([key for key in keys if key.startswith(prefixes)], MAX_LISTED_KEYS)

    if all(run.codec.is_trained for run in runs):
        cause = among_keys(CODEC_LOSS_KEYS)
        warning = f"the runs differ in {cause}, so their losses may measure different things. {FOR_CODECS}"
        return [warning] if cause else []
    if any(run.codec.is_trained for run in runs):
        return ["only some of the runs train a codec, so their losses are not comparable."]

    cause = among_keys(CODEC_KEYS)
    fingerprints = {run.codec.fingerprint for run in runs}
    if "" not in fingerprints:  # One path may have held two codecs, and two paths may hold the same.
        cause = (cause or "other weights") if len(fingerprints) > 1 else ""
    elif not cause and "init_from" in keys:
        return ["init_from decides a run's codec, and losses are comparable only where the codec is the same."]
    return [f"the runs have different codecs ({cause}), so their losses are not comparable."] if cause else []


def _score_warnings(runs: Sequence[_Run]) -> list[str]:
    warnings = []
    evaluations = {run.row.name: run.evaluation for run in runs if run.evaluation}
    on_text = [f"{name} ({found['text_file']['name']})" for name, found in evaluations.items() if "text_file" in found]
    if on_text:
        warnings.append(f"these runs' scores are on a text file, and not on held-out texts: {', '.join(on_text)}.")
    methods = dict.fromkeys(map(method, evaluations.values()))
    if len(methods) > 1:
        ways = " / ".join(methods)
        warnings.append(f"the evaluations were made in different ways, so their scores are not comparable: {ways}.")
    return warnings


def _split(runs: Sequence[_Run], key: Callable[[_Run], Hashable]) -> list[list[_Run]]:
    """The runs, in one list for each value of `key`, in order of first appearance."""
    parts = defaultdict(list)
    for run in runs:
        parts[key(run)].append(run)
    return list(parts.values())


def _split_by_data(runs: Sequence[_Run]) -> list[list[_Run]]:
    """Runs are on the same data unless their data reports or digests show otherwise."""
    first_overview = next((run.data_overview for run in runs if run.data_overview), ())
    first_digests = next((run.data_digests for run in runs if run.data_digests), ())
    return _split(runs, lambda run: (run.data_overview or first_overview, run.data_digests or first_digests))


# Grouping by seed.


def _seed_groups(runs: Sequence[_Run], which: CheckpointChoice, warnings: list[str]) -> list[SeedGroup]:
    """Every run is in exactly one group. `warnings` gains the reasons why any seeds are not averaged."""
    # A logger's settings, such as the run's name in a logging service, have no effect on training.
    columns = {key: _without_seed(key, runs) for key in runs[0].row.settings if not key.startswith("loggers.")}

    def settings_of(run: _Run) -> dict[str, Any]:
        return {key: values[run.row.name] for key, values in columns.items() if not _all_equal([*values.values()])}

    groups = []
    for same_settings in _split(runs, lambda run: json.dumps(settings_of(run), default=str)):
        has_seeds = len(_split(same_settings, _seed)) > 1
        for members in _split_unlike(same_settings, which, warnings) if has_seeds else [[run] for run in same_settings]:
            rows = [run.row for run in members]
            same_method = len(_split(members, _evaluation_method)) == 1
            if not same_method:
                warnings.append(
                    f"the scores of {_names(members)} are not averaged, because the runs were not all evaluated in "
                    "the same way. Run `evaluate` on each with the same options."
                )
            groups.append(SeedGroup.of(rows, list(map(_seed, members)), settings_of(members[0]), same_method))
    return groups


def _without_seed(key: str, runs: Sequence[_Run]) -> dict[str, Any]:
    """A key's value by run name. If the key just follows `seed` or `run_dir`, the value is that interpolation."""

    def template(run: _Run) -> Any:
        value = run.config[key]
        run_dir = run.config.get("run_dir")
        if "seed" in key.rpartition(".")[2] and value == _seed(run):  # The key's name rules out a coincidence.
            return "${seed}"
        if isinstance(value, str) and run_dir and Path(value).is_relative_to(run_dir):
            return str("${run_dir}" / Path(value).relative_to(run_dir))
        return value

    values = {run.row.name: run.row.settings[key] for run in runs}
    templates = {run.row.name: template(run) for run in runs if key in run.config}
    return values | templates if _all_equal([*templates.values()]) else values


def _split_unlike(runs: list[_Run], which: CheckpointChoice, warnings: list[str]) -> list[list[_Run]]:
    """Divide runs that have the same settings into sets that may be averaged."""
    by_data = _split_by_data(runs)
    if len(by_data) > 1:
        warnings.append(f"runs on different data are not averaged: {' / '.join(map(_names, by_data))}.")

    parts = []
    for same_data in by_data:
        parts += [[run] for run in same_data if run.row.metrics["step"] is None]
        started = [run for run in same_data if run.row.metrics["step"] is not None]
        by_step = _split(started, lambda run: run.last_step)
        stops = " / ".join(f"{_names(part)} at {part[0].last_step:,}" for part in by_step)
        if len(by_step) < 2 or isinstance(which, int):
            by_step = [started] if started else []
        elif which or started[0].config.get("optim.patience"):  # The user expects the steps to differ.
            warnings.append(f"these runs are averaged although they stopped at different steps: {stops}.")
            by_step = [started]
        else:
            warnings.append(
                f"runs that stopped at different steps are not averaged: {stops}. "
                "Finish them, or compare them with --checkpoint STEP or --checkpoint best."
            )
        for same_step in by_step:
            by_seed = _split(same_step, _seed)
            parts.append([first for first, *_ in by_seed])
            for first, *repeats in by_seed:
                parts += [[run] for run in repeats]
                if repeats:
                    warnings.append(
                        f"a repeated seed is not an independent run, so {first.row.name} is averaged "
                        f"and {_names(repeats)} (also seed {_seed(first)}) is not."
                    )
    return parts


def _seed(run: _Run) -> Any:
    return run.config.get("seed")


def _evaluation_method(run: _Run) -> tuple[str, str] | None:
    return (method(run.evaluation), run.evaluation["weights"]) if run.evaluation else None


def _names(runs: Sequence[_Run]) -> str:
    return ", ".join(run.row.name for run in runs)
