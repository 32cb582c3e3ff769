"""Which column of a table with named columns names the audio."""

from collections.abc import Mapping, Sequence

from audiotrain.corpus.fields import FILE_FIELDS, SPEAKER_FIELDS, TEXT_FIELDS
from audiotrain.corpus.tables.headerless import AudioTest, NoFileColumn
from audiotrain.corpus.walking import is_audio
from audiotrain.utils.errors import UserError, listing

NEVER_FILES = {*TEXT_FIELDS, *SPEAKER_FIELDS, "", "start", "end", "duration", "weight", "bpm", "index", "unnamed_0"}


def file_column_of(path: str, sample: Mapping[str, Sequence[str]], names_audio: AudioTest) -> str:
    """By its name, or else by its values. `sample` holds some cells of each column, by the column's name."""
    named = next((name for name in FILE_FIELDS if name in sample), None)
    if named not in (None, "id") and any(map(names_audio, sample[named])):  # An id may be only a row's number.
        return named

    evidence = {name: _evidence(cells, names_audio) for name, cells in sample.items() if name not in NEVER_FILES}
    strongest = max(evidence.values(), default=0)
    best = [name for name in evidence if evidence[name] == strongest]
    if named in best:
        return named
    if not strongest:
        message = (
            f"{path}: none of the columns {listing(sample)} names an audio file that lies beside it. "
            "Call the column of files file_name."
        )
        raise NoFileColumn(message, [sample[name][0] for name in evidence if sample[name]])
    if len(best) > 1 and any(sample[name] != sample[best[0]] for name in best):
        raise UserError(f"{path}: {' and '.join(best)} could each name the audio. Call the right one file_name.")
    return best[0]


def _evidence(cells: Sequence[str], names_audio: AudioTest) -> int:
    """A number may match a file by chance, so it counts for least."""
    return sum(1 + is_audio(cell) + (not cell.isdecimal()) for cell in set(cells) if names_audio(cell))
