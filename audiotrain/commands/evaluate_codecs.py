"""`evaluate` and `compare` for codecs: open or build each codec, fit those that need it, and score them all."""

import copy
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from audiotrain.checkpoints.codecs import with_codebooks
from audiotrain.checkpoints.loading import open_stored
from audiotrain.checkpoints.reading import CheckpointChoice
from audiotrain.codec.base import Codec, fingerprint_of
from audiotrain.commands.held_out import check_limit, default_dataset, given_sources, held_out_of, moved_dataset, run_of
from audiotrain.config import CONF
from audiotrain.config.compose import compose_settings
from audiotrain.config.files import options_of
from audiotrain.config.keys import is_within
from audiotrain.config.overrides import Override, as_overrides
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.summary import size
from audiotrain.data.fitting import fit_codec
from audiotrain.data.review import language_for
from audiotrain.metrics.base import Evaluation
from audiotrain.metrics.codecs import CodecTest, task_of
from audiotrain.metrics.evaluation import Judges
from audiotrain.metrics.speech import share_audio
from audiotrain.models.base import AudioLM
from audiotrain.models.tts import TTSModel
from audiotrain.report.comparison import CodecComparison
from audiotrain.training.parts import check_if_plug_in, make_codec
from audiotrain.training.sources import Sources
from audiotrain.utils import console, registry
from audiotrain.utils.devices import preserve_random_state, seeded, usable_device
from audiotrain.utils.errors import UserError
from audiotrain.utils.files import StrPath

CPU = torch.device("cpu")
OVERRIDE = re.compile(r"[+~]*[\w.]+=")
FIT_ELSEWHERE = "To fit on one folder and score on another, give --dset TRAIN datasource.evaluate=TEST."


class Candidate(NamedTuple):
    """A codec, a model that stands for its codec, or an option of `codec=`; and its `codec.*` overrides."""

    subject: Codec | AudioLM | str
    overrides: list[str]


def is_codec_option(name: object, plugins: registry.PlugIns) -> bool:
    """Whether a name is an option of `codec=`. A path that exists comes first."""
    if not isinstance(name, str) or os.path.lexists(name):
        return False
    with registry.providing(plugins):
        return name in (*options_of("codec", [CONF]), *registry.plug_in_kinds("codec"))


def split_overrides(overrides: Sequence[str]) -> tuple[list[str], list[str]]:
    """The `codec.*` overrides, and the others."""
    of_codec = [override for override in overrides if Override.parse(override).key.startswith("codec.")]
    return of_codec, [override for override in overrides if override not in of_codec]


def compare_codecs(
    arguments: Sequence[Any],
    dset: StrPath | Sequence[StrPath],
    overrides: Mapping[str, Any] | Sequence[str] | None,
    checkpoint: CheckpointChoice,
    task: str | None,
    asr: str | None,
    metrics: Sequence[str] | None,
    limit: int,
    device: str,
    plugins: registry.PlugIns,
) -> CodecComparison:
    """`arguments` are codecs and overrides, in the order typed. `checkpoint` applies to the codecs that are runs."""
    check_limit(limit)
    target = usable_device(device)
    for_all, given = split_overrides(as_overrides(dset=dset, overrides=overrides))
    names: list[str] = []
    candidates: list[Candidate] = []
    for argument in arguments:
        if not (isinstance(argument, str) and OVERRIDE.match(argument) and not os.path.lexists(argument)):
            names.append(type(argument).__name__ if isinstance(argument, Codec | AudioLM) else os.fspath(argument))
            candidates.append(Candidate(_opened(argument, checkpoint, plugins), list(for_all)))
        elif not is_within(Override.parse(argument).key, "codec"):
            given.append(argument)
        elif candidates:
            candidates[-1].overrides.append(argument)
            names[-1] += f" {argument.replace('codec.', '', 1)}"
        else:
            raise UserError(f"{argument} applies to the codec before it. Put it after that codec.")
    if not candidates:
        raise UserError("There is nothing to compare. Give codecs, such as spectral or a run of solver=compression.")

    judges = Judges(None, asr, [metrics] if isinstance(metrics, str) else metrics)
    comparison = CodecComparison()
    for number, results in enumerate(score_codecs(candidates, given, judges, limit, 0, task, target, plugins)):
        comparison[f"{names[number]} ({number + 1})" if names[number] in comparison else names[number]] = results
    return comparison


def _opened(argument: Any, checkpoint: CheckpointChoice, plugins: registry.PlugIns) -> Codec | AudioLM | str:
    if isinstance(argument, Codec | AudioLM):
        return copy.deepcopy(argument)  # Scoring moves it to the device.
    if is_codec_option(argument, plugins):
        return str(argument)
    is_run = os.path.isdir(os.path.join(os.path.expanduser(argument), "checkpoints"))
    return open_stored(argument, checkpoint=checkpoint if is_run else None, plugins=plugins)


def score_codecs(
    candidates: Sequence[Candidate],
    given: Sequence[str],
    judges: Judges,
    limit: int,
    seed: int,
    task: str | None,
    device: torch.device | None,
    plugins: registry.PlugIns,
) -> list[Evaluation]:
    """Score every codec on the same excerpts: of the data that `given` names, or else of the first codec's run.

    With no `device`, a codec stays where it is.
    """
    if task not in (None, "speech", "music"):
        raise UserError(f"There is no task {task}. Give speech or music.")
    first = candidates[0].subject
    if isinstance(first, str) and not given:
        raise UserError(f"{first} is not a run, so it has no dataset. Give audio with --dset PATH.")
    run = None if isinstance(first, str) or len(candidates) > 1 else run_of(first)
    if given:
        sources = given_sources(given, run, None)
        own = moved_dataset(sources, run)
    else:
        assert not isinstance(first, str)
        own = default_dataset(first, run)
        sources = own.sources
    corpus = own.corpus if own else sources.audited
    held_out, split = held_out_of(corpus, *((corpus.part("valid"), "validation") if own else (corpus.clips, "given")))

    with preserve_random_state(CPU), registry.providing(plugins):
        kind_of_audio = task or task_of(held_out)
        codecs = [_codec_of(candidate, kind_of_audio) for candidate in candidates]
        unfitted = [_is_unfitted(one.subject, codec) for one, codec in zip(candidates, codecs, strict=True)]
        fit_on: Sequence[Clip] = []
        if any(unfitted):
            fit_on, held_out, split = _split_for_fitting(sources, held_out, split, kind_of_audio)
        for number, candidate in enumerate(candidates):
            if unfitted[number]:
                codecs[number] = copy.deepcopy(codecs[number])  # It may be the caller's.
                fit_codec(codecs[number], fit_on, sources.cache, check_if_plug_in)
                _warn_if_heard("the codec was fitted on", fit_on, held_out)
            elif given and not isinstance(candidate.subject, str):
                _warn_if_trained_on(candidate.subject, held_out)

        language = first.speaking.language if isinstance(first, TTSModel) else language_for(sources.settings, held_out)
        test = CodecTest(held_out, split, judges, limit, language, device or CPU, task)
        evaluations = []
        for candidate, codec, was_fitted in zip(candidates, codecs, unfitted, strict=True):
            results = test.score(codec.to(device) if device else codec, seed)
            origin = {} if isinstance(candidate.subject, str) else candidate.subject.origin
            results.update(step=origin.get("step"), weights=origin.get("weights", "raw"))
            if was_fitted:
                results["fitted_clips"] = len(fit_on)
            evaluations.append(results)
    return evaluations


def _codec_of(candidate: Candidate, task: str) -> Codec:
    subject, overrides = candidate
    if isinstance(subject, str):  # An option may have other defaults for speech.
        settings = compose_settings([*(["solver=tts"] if task == "speech" else []), f"codec={subject}", *overrides])
        with seeded(CPU, settings.seed):
            return make_codec(settings)

    codec = subject.codec if isinstance(subject, AudioLM) else subject
    for override in map(Override.parse, overrides):
        if override.key != "codec.codebooks" or not override.value.isdecimal():
            raise UserError(
                f"{override} cannot change a codec that is already trained. "
                "Only codec.codebooks=NUMBER can, for a DAC or a Mimi."
            )
        codec = with_codebooks(codec, int(override.value))
    return codec


def _is_unfitted(subject: Codec | AudioLM | str, codec: Codec) -> bool:
    if isinstance(subject, AudioLM) or not codec.needs_fitting:
        return False
    if isinstance(subject, str):
        return True
    # A codec that was taken out of a model has no `origin`, but its weights are no longer those of a new codec.
    return fingerprint_of(codec.state_dict()) == fingerprint_of(type(codec)(**codec.settings()).state_dict())


def _split_for_fitting(
    sources: Sources, held_out: Sequence[Clip], split: str, task: str
) -> tuple[Sequence[Clip], Sequence[Clip], str]:
    """The clips to fit on, and those to score on with their split's name. The data is split as training splits it."""
    corpus = sources.corpus(whole_clips=task == "speech")
    if split == "test":
        return corpus.part("train"), held_out, split
    if not corpus.part("valid"):
        raise UserError(f"A codec must be fitted first, and this is too little audio to hold any out. {FIT_ELSEWHERE}")
    console.warn(
        f"a codec must be fitted first, and this data has no test split. It is fitted on {size(corpus.part('train'))}, "
        f"and the scores are on the validation split: {size(corpus.part('valid'))}. {FIT_ELSEWHERE}"
    )
    return corpus.part("train"), corpus.part("valid"), "validation"


def _warn_if_trained_on(loaded: Codec | AudioLM, held_out: Sequence[Clip]) -> None:
    # A model's run says what its codec has heard only if that run fitted the codec.
    run = run_of(loaded) if isinstance(loaded, Codec) or loaded.codec.needs_fitting else None
    if run and run.clip_list:
        trained_on = [clip for clip in run.clip_list.clips if clip.split == "train"]
        _warn_if_heard(f"{run.checkpoint} was trained on", trained_on, held_out)


def _warn_if_heard(beginning: str, heard: Sequence[Clip], held_out: Sequence[Clip]) -> None:
    by_file = defaultdict(list)
    for clip in heard:
        by_file[clip.digest].append(clip)
    shared = sum(any(share_audio(clip, other) for other in by_file[clip.digest]) for clip in held_out)
    if shared:
        console.warn(f"{beginning} {console.count(shared, 'clip')} of these, which inflates its scores.")
