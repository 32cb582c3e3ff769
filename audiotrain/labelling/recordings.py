"""The recordings to label, with all that their folder already says of them."""

from dataclasses import replace
from pathlib import Path

from audiotrain.corpus import summary
from audiotrain.corpus.addresses import is_address
from audiotrain.corpus.audit import Limits
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.facts import facts_of
from audiotrain.corpus.label_record import sound_of
from audiotrain.corpus.load import load_corpus
from audiotrain.corpus.reading import ReadOptions
from audiotrain.labelling.tracks import TrackChoice
from audiotrain.utils import console
from audiotrain.utils.errors import UserError

PROBLEMS_SHOWN_OF_EACH_KIND = 5
WHOLE_FILES = ReadOptions(whole_files=True)


def recordings_at(path: str, cache: Path, track: TrackChoice | None = None) -> list[Clip]:
    """Every sound audio file, whole, whether or not a table lists it. With no `track`, each file's first is taken."""
    corpus = load_corpus({"train": [path]}, cache, replace(WHOLE_FILES, layout="folder"), valid_fraction=0)
    listed = _listed_whole(path, cache)
    recordings = [_described(recording, listed.get(recording.path)) for recording in corpus.clips]
    lost = [problem for problem in corpus.problems if problem.dropped]
    if track:
        recordings = track.apply(recordings, [problem.path for problem in lost if problem.reason == "silent"], cache)
        lost = [problem for problem in lost if problem.path not in track.copied]
    for line in summary.problem_lines(lost, PROBLEMS_SHOWN_OF_EACH_KIND):
        console.info(line)
    if not recordings:
        raise UserError(f"{path}: {summary.refusal(corpus, Limits())}")
    if is_address(path):
        console.warn(f"the rows will point into the cache's copy of {path}, which `cache clear` removes.")

    for clip, (_, facts) in zip(recordings, facts_of([clip.ref for clip in recordings], cache), strict=True):
        clip.recording = bytes.fromhex(sound_of(facts))  # Results are cached under this, so retagging costs no work.
    return recordings


def _listed_whole(path: str, cache: Path) -> dict[str, Clip]:
    try:
        corpus = load_corpus({"train": [path]}, cache, WHOLE_FILES, valid_fraction=0)
    except UserError as error:
        console.warn(f"a table among the recordings cannot be read, so it adds nothing to their labels. {error}")
        return {}
    return {clip.path: clip for clip in corpus.clips if not clip.is_segment}


def _described(recording: Clip, row: Clip | None) -> Clip:
    if row is None:
        return recording
    text = row.text or recording.text
    speaker = row.speaker or recording.speaker
    return replace(recording, text=text, speaker=speaker, tags={**recording.tags, **row.tags}, split=row.split)
