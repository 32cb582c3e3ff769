"""`check` and `prepare`: a corpus as training would see it, with no model and no torch."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from audiotrain import audio
from audiotrain.config.compose import compose_settings
from audiotrain.config.overrides import Overrides, as_overrides
from audiotrain.corpus import summary
from audiotrain.corpus.clip import CAPTION_TAGS, SPLIT_NAMES, Clip
from audiotrain.corpus.clip_table import Corpus
from audiotrain.corpus.fields import TIME_FIELD
from audiotrain.corpus.load import LAYOUTS
from audiotrain.corpus.walking import is_audio
from audiotrain.data.beats import BeatReport, beat_report, describe_beat
from audiotrain.data.review import rare_sounds_in
from audiotrain.training.raw_sources import unlabelled_sources
from audiotrain.training.sources import KEY_OF_SPLIT, Sources
from audiotrain.utils import console
from audiotrain.utils.cache_store import cache_folder
from audiotrain.utils.destinations import check_new_folder
from audiotrain.utils.errors import UserError, printable
from audiotrain.utils.files import StrPath, link, write_text, writing

if TYPE_CHECKING:
    from audiotrain.text.checks import PhoneCount

PROBLEMS_SHOWN_OF_EACH_KIND = 20
REQUIRED_BY_AUDIOCRAFT = ("title", "artist", "name", *CAPTION_TAGS)
MAX_NAME_CHARACTERS = 100


@dataclass(repr=False)
class Audit(Corpus):
    """A corpus's usable `clips` and its `problems`. Its str() is what the command prints."""

    refusal: str | None = None  # Why training would refuse to start, if it would.
    rare_sounds: "list[PhoneCount] | None" = None  # Phonemes that are rare in training. None if the model reads none.
    beat: BeatReport | None = None  # How much of the music has a clear beat, if the solver uses that.
    awaits_labels: bool = False  # True if there are no transcripts, and the solver would make them.

    def describe(self, problems_of_each_kind: int | None = PROBLEMS_SHOWN_OF_EACH_KIND) -> str:
        problems = summary.problem_lines(self.problems, problems_of_each_kind) or ["No problems found."]
        if problems_of_each_kind is None:
            problems += [f"left out as {reason}: {path}" for path, reason in self.unread]
        beat = [f"Beat      {describe_beat(self.beat)}"] if self.beat else []
        return "\n".join(
            map(printable, [*summary.overview(self), *beat, *_sound_lines(self.rare_sounds), "", *problems])
        )

    def as_json(self) -> dict[str, Any]:
        """What `check --json` prints."""
        files = summary.count_files(self)
        left_out = [{"path": path, "reason": reason} for path, reason in files.left_out.items()]
        clip_keys = ("path", "start", "duration", "text", "speaker", "split", "sample_rate", "tags")
        problem_keys = ("path", "reason", "dropped", "detail")
        return {
            "layout": self.layout,
            "notes": self.notes,
            "clips": [{key: getattr(clip, key) for key in clip_keys} for clip in self.clips],
            "problems": [{key: getattr(problem, key) for key in problem_keys} for problem in self.problems],
            "files": {"found": files.found, "used": files.used, "left_out": left_out},
            **({"beat": self.beat} if self.beat else {}),
            **({"room": self.room} if self.room else {}),
            **({} if self.rare_sounds is None else {"rare_sounds": [sound._asdict() for sound in self.rare_sounds]}),
        }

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
        "          Record sentences with words such as those, so that the voice learns how the speaker says them.",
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
    """As `check`, but a corpus with no usable clip is returned too.

    `whole_clips` is for editing the clips' labels: it divides no clip for validation, and tracks no beats.
    """
    sources = _sources(as_overrides(solver, path, overrides), layout, config_dir)
    result = _audit(sources, whole_clips)
    if sources.settings.conditioners.beat.use and result.clips and not whole_clips:
        result.beat = beat_report(result.clips, cache_folder(sources.settings.cache.path))
    return result


def _sources(arguments: list[str], layout: str | None, config_dir: StrPath | None) -> Sources:
    return Sources(compose_settings([*arguments, f"datasource.layout={layout}"] if layout else arguments, config_dir))


def _audit(sources: Sources, whole_clips: bool) -> Audit:
    corpus = sources.corpus(whole_clips=whole_clips)
    training_clips = corpus.part("train")
    awaits_labels = not corpus.clips and bool(unlabelled_sources(sources))
    return Audit(
        corpus.layout,
        list(corpus.clips),
        list(corpus.problems),
        corpus.notes,
        unread=list(corpus.unread),
        room=corpus.room,
        refusal=None if awaits_labels else summary.refusal(corpus, sources.limits),
        rare_sounds=rare_sounds_in(sources.settings, training_clips) if training_clips else None,
        awaits_labels=awaits_labels,
    )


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
    """Write AudioCraft's `SPLIT/data.jsonl` for each split. Returns each manifest with its clips."""
    folder = Path(out).expanduser().absolute()
    sources = _sources(as_overrides(None, path, overrides), layout, config_dir)
    keys = sources.settings.datasource
    paths = [Path(given).expanduser() for key in KEY_OF_SPLIT.values() for given in keys.paths(key)]
    check_new_folder(folder, data=map(_folder_of_data, paths))
    result = _audit(sources, whole_clips=True)
    for line in summary.problem_lines(result.problems, 5):
        console.info(line)
    if result.awaits_labels:
        raise UserError(f"{path} has no clips with transcripts. Run `python -m audiotrain label` on it first.")
    if result.refusal:
        raise UserError(result.refusal)

    written = {}
    with writing(folder), console.progress("Writing", len(result.clips)) as advance, audio.reading_forward():
        for split in SPLIT_NAMES:
            clips = list(result.part(split))
            lines = []
            for number, clip in enumerate(clips):
                file = _audio_for_audiocraft(clip, folder / split / "audio", number)
                record = {"path": file, "duration": clip.duration, "sample_rate": clip.sample_rate}
                record |= {"amplitude": None, "weight": clip.weight, "info_path": None}
                lines.append(json.dumps(record) + "\n")
                advance(1)
            if clips or split != "test":
                write_text(folder / split / "data.jsonl", "".join(lines))
                written[folder / split / "data.jsonl"] = clips
    return written


def _folder_of_data(path: Path) -> Path:
    """The folder that must not be written to. For a recording or a standard manifest, that is its parent."""
    if not path.is_file():
        return path
    is_manifest = any(layout.manifests(str(path.parent), [path.name]) for layout in LAYOUTS.values())
    return path.parent if is_manifest or is_audio(path.name) else path


def _audio_for_audiocraft(clip: Clip, folder: Path, number: int) -> str:
    """The path to list for a clip.

    AudioCraft takes only whole files, and looks for a caption only in a JSON file beside the audio. Source data is
    never written to, so a clip that needs such a file is linked into `folder`, and a segment is cut out.
    """
    with audio.decode(clip.ref) as source:
        channels = 1 if clip.channel is not None else min(source.channels, 2)
        is_corrected = clip.channel is not None or source.gain != 1 or source.stated_frames
    needs_cutting = clip.is_segment or is_corrected or clip.member is not None
    if not (needs_cutting or clip.text or clip.tags or clip.speaker):
        return clip.path
    name = Path(clip.member.shard if clip.member else clip.path).name[-MAX_NAME_CHARACTERS:]
    target = folder / f"{number:06d}_{name}"
    if needs_cutting:
        target = target.with_suffix(".flac")
        audio.write(target, clip.read(clip.sample_rate, channels=channels), clip.sample_rate)
    else:
        link(clip.path, target)

    sidecar = dict.fromkeys(REQUIRED_BY_AUDIOCRAFT, "")
    # A segment's file holds only the segment, so times among its tags would cut it a second time.
    sidecar |= {tag: value for tag, value in clip.tags.items() if not (clip.is_segment and TIME_FIELD.fullmatch(tag))}
    text_field = "text" if "description" in clip.tags else "description"  # Speech may describe its voice too.
    write_text(target.with_suffix(".json"), json.dumps(sidecar | {text_field: clip.text, "speaker": clip.speaker}))
    return str(target)
