"""`check` and `prepare`: a corpus as training would see it, with no model and no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from audiotrain.config.compose import compose_settings
from audiotrain.config.overrides import as_overrides
from audiotrain.corpus import summary
from audiotrain.corpus.clip import Clip, Corpus
from audiotrain.corpus.layouts import LAYOUTS
from audiotrain.corpus.manifests import write_manifests
from audiotrain.corpus.walking import is_audio
from audiotrain.tasks import TASKS
from audiotrain.training.raw_sources import unlabelled_sources
from audiotrain.training.sources import KEY_OF_SPLIT, corpus_of, limits_of
from audiotrain.utils import console
from audiotrain.utils.destinations import check_new_folder
from audiotrain.utils.errors import UserError
from audiotrain.utils.escaping import printable
from audiotrain.utils.files import StrPath

if TYPE_CHECKING:
    from audiotrain.text.checks import PhoneCount

PROBLEMS_SHOWN_OF_EACH_KIND = 20

Overrides = Mapping[str, Any] | Sequence[str] | None


@dataclass(repr=False)
class Audit(Corpus):
    """A corpus's usable `clips` and its `problems`. Its str() is what the command prints."""

    refusal: str | None = None  # Why training would not start on it, if it would not.
    rare_sounds: "list[PhoneCount] | None" = (
        None  # Those that the training clips have too seldom. None without phonemes.
    )
    awaits_labels: bool = False  # It has no transcripts, and this solver would make them.

    def describe(self, problems_of_each_kind: int | None = PROBLEMS_SHOWN_OF_EACH_KIND) -> str:
        problems = summary.problem_lines(self.problems, problems_of_each_kind) or ["No problems found."]
        if problems_of_each_kind is None:
            problems += [f"left out as {reason}: {path}" for path, reason in self.unread.items()]
        return "\n".join(map(printable, [*summary.overview(self), *_sound_lines(self.rare_sounds), "", *problems]))

    def as_json(self) -> dict[str, Any]:
        if self.rare_sounds is None:
            return summary.as_json(self)
        return summary.as_json(self) | {"rare_sounds": [sound._asdict() for sound in self.rare_sounds]}

    def __str__(self) -> str:
        return self.describe()

    def __repr__(self) -> str:
        return f"<Audit of a {self.layout} layout: {len(self.clips):,} clips, {len(self.problems):,} problems>"


def _sound_lines(rare_sounds: "list[PhoneCount] | None") -> list[str]:
    if rare_sounds is None:
        return []
    if not rare_sounds:
        return ["Sounds    none of the language's is missing or rare"]
    missing = [f"{sound.phone} ({sound.example})" for sound in rare_sounds if not sound.times]
    rare = [f"{sound.phone} ({sound.example}: {sound.times})" for sound in rare_sounds if sound.times]
    return [
        f"Sounds    missing: {', '.join(missing) or 'none'}",
        f"          heard only a few times: {', '.join(rare) or 'none'}",
        "          A voice says these badly. Record some sentences with words such as those.",
    ]


def audit(
    path: StrPath | Sequence[StrPath],
    solver: str | None = None,
    overrides: Overrides = None,
    *,
    layout: str | None = None,
    config_dir: StrPath | None = None,
    whole_clips: bool = False,
) -> Audit:
    """As `check`, but a corpus with no usable clip is a result too. `whole_clips` divides none for validation."""
    arguments = as_overrides(solver, path, overrides)
    if layout:
        arguments.append(f"datasource.layout={layout}")
    settings = compose_settings(arguments, config_dir)
    corpus = corpus_of(settings, whole_clips)
    refusal = summary.refusal(corpus, limits_of(settings))
    training_clips = corpus.part("train")
    rare_sounds = TASKS[settings.task].rare_sounds(settings, training_clips) if training_clips else None
    clips = list(corpus.clips)
    problems = list(corpus.problems)
    result = Audit(corpus.layout, clips, problems, corpus.notes, refusal, rare_sounds, unread=dict(corpus.unread))
    if not clips and unlabelled_sources(settings):
        return replace(result, refusal=None, awaits_labels=True)
    return result


def check(
    path: StrPath | Sequence[StrPath],
    solver: str | None = None,
    overrides: Overrides = None,
    *,
    layout: str | None = None,
    config_dir: StrPath | None = None,
) -> Audit:
    """Audit whatever `dset=` takes, as training with this solver and these overrides would.

    Raises `UserError`, which lists the problems, if no clip is usable or would be once it is labelled.
    """
    result = audit(path, solver, overrides, layout=layout, config_dir=config_dir)
    if not result.clips and not result.awaits_labels:
        problems = summary.problem_lines(result.problems, PROBLEMS_SHOWN_OF_EACH_KIND)
        raise UserError(result.refusal, *problems)
    return result


def prepare(
    path: StrPath,
    out: StrPath,
    overrides: Overrides = None,
    *,
    layout: str | None = None,
    config_dir: StrPath | None = None,
) -> dict[Path, list[Clip]]:
    """Write split manifests that AudioCraft also reads. Returns each manifest with its clips."""
    folder = Path(out).expanduser().absolute()
    source = compose_settings(as_overrides(None, path, overrides), config_dir).datasource
    paths = [Path(given).expanduser() for split in KEY_OF_SPLIT.values() for given in source.paths(split)]
    check_new_folder(folder, data=map(_folder_of_data, paths))
    result = audit(path, overrides=overrides, layout=layout, config_dir=config_dir, whole_clips=True)
    for line in summary.problem_lines(result.problems, 5):
        console.info(line)
    if result.awaits_labels:
        raise UserError(f"{path} has no clips with transcripts. Run `python -m audiotrain label` on it first.")
    if result.refusal:
        raise UserError(result.refusal)
    return write_manifests(result, folder)


def _folder_of_data(path: Path) -> Path:
    """A recording, or the manifest that a layout would find, stands for the folder that it lies in."""
    if not path.is_file():
        return path
    is_manifest = any(layout.manifests(str(path.parent), [path.name]) for layout in LAYOUTS.values())
    return path.parent if is_manifest or is_audio(path.name) else path
