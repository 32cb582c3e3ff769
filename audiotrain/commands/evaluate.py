"""`evaluate`: is a model any good, and is it or its codec the limit?"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from audiotrain.checkpoints.folder import RunFolder
from audiotrain.checkpoints.loading import load
from audiotrain.commands.generate import read_prompts
from audiotrain.commands.held_out import evaluation_data
from audiotrain.config.overrides import as_overrides
from audiotrain.metrics.results import Evaluation
from audiotrain.metrics.speech import TextFile
from audiotrain.models.base import AudioLM
from audiotrain.models.voice import TTSModel
from audiotrain.tasks.base import Judges
from audiotrain.tasks.evaluation import evaluate_model
from audiotrain.utils import console
from audiotrain.utils.errors import UserError
from audiotrain.utils.files import StrPath


def evaluate(
    model: StrPath | AudioLM,
    dset: StrPath | Sequence[StrPath] | None = None,
    *,
    overrides: Mapping[str, Any] | Sequence[str] | None = None,
    text_file: StrPath | None = None,
    checkpoint: str | int | None = None,
    scorer: str | None = None,
    asr: str | None = None,
    metrics: Sequence[str] | None = None,
    limit: int = 200,
    seed: int = 0,
    device: str = "auto",
    weights: str | None = None,
    precision: str = "float32",
    base: StrPath | None = None,
) -> Evaluation:
    """Score a model beside real held-out audio and its codec round trip, as in `result["model"]["wer"]`.

    `model` is whatever `load` takes, with the same options, or a model that is loaded. `dset` is other held-out audio
    than the run's own, and `limit` the most clips to use, or 0 for all. `scorer` judges music, or is "none", and `asr`
    judges speech. `metrics` names plug-ins; by default all that are installed are used.

    `dset` is read with the run's own `datasource` settings where they fit it, and `overrides` changes those.

    With `text_file`, a speech model says its lines, at most `limit` of them, in place of the held-out clips' texts.

    The result for a run's checkpoint is kept in its folder, for `report`, `compare` and the model card, unless
    the folder already has one with more clips, or with as many clips and more measures.
    """
    if not isinstance(limit, int) or limit < 0:
        raise UserError(f"limit must be a number of clips, or 0 for all, not {limit!r}.")
    judges = Judges(scorer, asr, [metrics] if isinstance(metrics, str) else metrics)
    lines = None if text_file is None else _read_text_file(text_file)
    given = as_overrides(dset=dset or None, overrides=overrides)
    if isinstance(model, AudioLM):
        if (checkpoint, weights, base, device, precision) != (None, None, None, "auto", "float32"):
            raise UserError("This model is already loaded. Give those options to audiotrain.load, or give its path.")
        return _evaluate(model, given, lines, judges, limit, seed)

    loaded = load(model, checkpoint=checkpoint, device=device, weights=weights, precision=precision, base=base)
    results = _evaluate(loaded, given, lines, judges, limit, seed)
    run = RunFolder.holding(loaded.origin["source"])
    if run and precision == "float32":
        try:
            run.keep_evaluation(results, given=bool(given or lines))
        except UserError as error:
            console.carry_on(error, f"the result is not kept for `report`. {error}")
    return results


def _read_text_file(path: StrPath) -> TextFile:
    lines = read_prompts(path)
    for line in lines:
        if not any(map(str.isalnum, line)):
            raise UserError(f"{path} has a line with nothing to say, {line!r}. Remove it, or give it a word.")
    return TextFile(Path(path).name, lines)


def _evaluate(
    model: AudioLM,
    given: list[str],
    text_file: TextFile | None,
    judges: Judges,
    limit: int,
    seed: int,
) -> Evaluation:
    if text_file and not isinstance(model, TTSModel):
        raise UserError(f"--text-file gives words to say, and this is a {model.task} model. Leave it out.")
    data = evaluation_data(model, given)._replace(text_file=text_file)
    was_training = model.training
    try:
        with torch.random.fork_rng([]):  # Building a judge draws weights, which its stored ones then replace.
            results = evaluate_model(model.eval(), data, judges, limit, seed)
    finally:
        model.train(was_training)
    results["step"] = model.origin.get("step")
    results["weights"] = model.origin.get("weights", "raw")
    return results
