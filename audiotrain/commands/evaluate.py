"""`evaluate`: score a model or a codec on held-out audio, and keep the result."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from audiotrain.checkpoints.folder import RunFolder
from audiotrain.checkpoints.loading import for_inference, open_stored
from audiotrain.codec.base import Codec
from audiotrain.commands.evaluate_codecs import Candidate, is_codec_option, score_codecs, split_overrides
from audiotrain.commands.generate import read_prompts
from audiotrain.commands.held_out import check_limit, evaluation_data
from audiotrain.config.overrides import as_overrides
from audiotrain.metrics.base import Evaluation
from audiotrain.metrics.evaluation import Judges, evaluate_model
from audiotrain.metrics.speech import TextFile
from audiotrain.models.base import AudioLM
from audiotrain.models.tts import TTSModel
from audiotrain.utils import console
from audiotrain.utils.devices import usable_device
from audiotrain.utils.errors import UserError
from audiotrain.utils.files import StrPath
from audiotrain.utils.registry import PlugIns


def evaluate(
    model: StrPath | AudioLM | Codec,
    dset: StrPath | Sequence[StrPath] | None = None,
    *,
    overrides: Mapping[str, Any] | Sequence[str] | None = None,
    codec: bool = False,
    task: str | None = None,
    text_file: StrPath | None = None,
    checkpoint: str | int | None = None,
    scorer: str | None = None,
    asr: str | None = None,
    metrics: Sequence[str] | None = None,
    limit: int = 200,
    seed: int = 0,
    device: str = "auto",
    weights: str | None = None,
    precision: str = "auto",
    base: StrPath | None = None,
    decoder: StrPath | None = None,
    plugins: PlugIns = None,
) -> Evaluation:
    """Score a model beside real held-out audio and its codec round trip, as in `result["model"]["wer"]`.

    `model` is whatever `load` takes, with the same options, or a model that is loaded. `dset` is other held-out audio
    than the run's own, and `limit` the most clips to use, or 0 for all. `scorer` judges music, or is "none", and `asr`
    judges speech. `metrics` names plug-ins; by default all that are installed are used.

    `dset` is read with the run's own `datasource` settings where they fit it, and `overrides` changes those.

    With `text_file`, a speech model says its lines, at most `limit` of them, in place of the held-out clips' texts.

    `model` may also be a codec: whatever `load_codec` takes, a `Codec`, or an option of `codec=` such as "spectral",
    whose keys `overrides` can set. With `codec=True`, a model stands for its codec. The scores are then in
    `result["codec"]`. `task` says whether the audio is "music" or "speech", and by default that is detected.

    The result for a run's checkpoint is kept in its folder, for `report`, `compare` and the model card, unless
    the folder already has one with more clips, or with as many clips and more measures.
    """
    check_limit(limit)
    judges = Judges(scorer, asr, [metrics] if isinstance(metrics, str) else metrics)
    lines = None if text_file is None else _read_text_file(text_file)
    given = as_overrides(dset=dset or None, overrides=overrides)
    is_loaded = isinstance(model, AudioLM | Codec)
    subject: AudioLM | Codec | str
    if isinstance(model, AudioLM | Codec):
        if (checkpoint, weights, base, decoder, device, precision) != (None, None, None, None, "auto", "auto"):
            raise UserError("This model is already loaded. Give those options to audiotrain.load, or give its path.")
        subject, target = model, model.device if isinstance(model, AudioLM) else None
    elif is_codec_option(model, plugins):
        if (checkpoint, weights, base, decoder) != (None, None, None, None):
            raise UserError(f"{model} names a kind of codec, and no run. Leave out the options that load a model.")
        subject, target = os.fspath(model), usable_device(device)
    else:
        target = usable_device(device)
        subject = open_stored(model, weights, base, checkpoint, plugins, decoder)

    if isinstance(subject, AudioLM) and not codec:
        if task:
            raise UserError(
                f"--task is for a codec, and this model makes {subject.makes}. Leave it out, or add --codec."
            )
        if target and not is_loaded:
            subject = for_inference(subject, target, precision)
        results = _evaluate(subject, given, lines, judges, limit, seed)
        is_the_runs_own = precision in ("auto", "float32") and decoder is None
    else:
        for_models = {"--text-file": lines, "--scorer": scorer, "--precision": precision not in ("auto", "float32")}
        for option, is_given in for_models.items():
            if is_given:
                raise UserError(f"{option} is for a model that generates, and a codec is being scored. Leave it out.")
        of_codec, given = split_overrides(given)
        [results] = score_codecs([Candidate(subject, of_codec)], given, judges, limit, seed, task, target, plugins)
        is_the_runs_own = isinstance(subject, Codec) and not of_codec

    if is_the_runs_own and not is_loaded and not isinstance(subject, str):
        _keep(results, subject.origin["source"], given=bool(given or lines))
    return results


def _keep(results: Evaluation, source: str, given: bool) -> None:
    run = RunFolder.of_checkpoint(source)
    try:
        if run:
            run.write_evaluation(results, given)
    except UserError as error:
        console.warn_exception(error, f"the result is not kept for `report`. {error}")


def _read_text_file(path: StrPath) -> TextFile:
    lines = read_prompts(path)
    for line in lines:
        if not any(map(str.isalnum, line)):
            raise UserError(f"{path} has a line with nothing to say, {line!r}. Remove it, or give it a word.")
    return TextFile(Path(path).name, lines)


def _evaluate(
    model: AudioLM, given: list[str], text_file: TextFile | None, judges: Judges, limit: int, seed: int
) -> Evaluation:
    if text_file and not isinstance(model, TTSModel):
        raise UserError(f"--text-file gives words to say, and this is a {model.family} model. Leave it out.")
    data = evaluation_data(model, given)._replace(text_file=text_file)
    was_training = model.training
    try:
        with torch.random.fork_rng([]):  # Building a scorer draws random initial weights.
            results = evaluate_model(model.eval(), data, judges, limit, seed)
    finally:
        model.train(was_training)
    results["step"] = model.origin.get("step")
    results["weights"] = model.origin.get("weights", "raw")
    return results
