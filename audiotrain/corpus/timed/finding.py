"""Which timed text belongs to a recording, and the clips that it cuts it into."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from audiotrain.corpus.clip import Clip
from audiotrain.corpus.names import comparable, stem_of
from audiotrain.corpus.reading import Reading
from audiotrain.corpus.textfiles import BadText
from audiotrain.corpus.timed.cues import without_markup
from audiotrain.corpus.timed.subtitles import read_subtitles
from audiotrain.corpus.timed.textgrids import read_textgrid
from audiotrain.corpus.timed.transcripts import holds_times, read_segments, read_timed_lines
from audiotrain.corpus.walking import is_audio
from audiotrain.utils.errors import listing

# Where a recording has several, the first listed wins.
READERS = {
    "srt": read_subtitles,
    "vtt": read_subtitles,
    "txt": read_timed_lines,
    "textgrid": read_textgrid,
    "json": read_segments,
}
# What may stand between a recording's name and the extension, as in talk.en-US.sdh.srt.
SUFFIXED = re.compile(
    r"(.+?)[._-](?:([a-z]{2,3}(?:[-_][a-z\d]{2,4})?)(?:[.-](?:sdh|cc|orig|auto|default)|-[\w-]{11})*|labels)"
)


class _File(NamedTuple):
    name: str
    extension: str
    language: str = ""


class TimedTexts:
    """Those of one folder, given its files' names."""

    def __init__(self, names: Iterable[str]) -> None:
        names = list(names)
        owners = {comparable(owner) for name in filter(is_audio, names) for owner in (name, stem_of(name))}
        self._by_owner: dict[str, list[_File]] = defaultdict(list)
        self.unmatched: list[str] = []  # Those that are named after no recording.
        for name in names:
            stem, _, extension = comparable(name).rpartition(".")
            if extension not in READERS:
                continue
            if stem in owners:
                self._by_owner[stem].append(_File(name, extension))
                continue
            suffixed = SUFFIXED.fullmatch(stem)
            if suffixed and suffixed[1] in owners and (not suffixed[2] or _language_code(suffixed[2])):
                self._by_owner[suffixed[1]].append(_File(name, extension, _language_code(suffixed[2] or "")))
            elif extension not in ("txt", "json") or (extension == "txt" and stem.startswith("label")):
                self.unmatched.append(name)

    def clips_of(self, whole: Clip, reading: Reading) -> list[Clip]:
        """The clips that a recording's timed text cuts it into. Without one, that is the whole of it."""
        folder, name = os.path.split(whole.path)
        files = [file for owner in (name, stem_of(name)) for file in self._by_owner.get(comparable(owner), ())]
        files = [file for file in files if _cuts(whole, file, os.path.join(folder, file.name), reading)]
        if not files:
            return [whole]
        file = _chosen(files, whole, reading)
        if file is None:
            return []
        try:
            clips = _cut(whole, file, os.path.join(folder, file.name), reading)
        except BadText as error:
            reading.drop(whole.path, "bad sidecar", f"{file.name}: {error.cause}")
            return []
        reading.note(f"recordings are cut by the timed text beside them, such as {file.name}", topic="timed text")
        return clips


def _cuts(whole: Clip, file: _File, path: str, reading: Reading) -> bool:
    """Beside a song's caption, subtitles are its lyrics. Beside a transcript, a TextGrid is its alignment."""
    if whole.text and (file.extension == "textgrid" or not reading.is_speech):
        return False
    if file.extension == "json":
        return path in reading.segment_sidecars
    if file.extension != "txt":
        return True
    if whole.text and not file.language and "labels" not in file.name.lower():
        return False  # That is where its text came from, and a large corpus should not open each twice.
    try:
        return holds_times(reading.scratch().text(path))
    except BadText:
        return False  # It has been reported as a caption.


def _chosen(files: list[_File], whole: Clip, reading: Reading) -> _File | None:
    """Subtitles in several languages are translations, of which only one is what is said."""
    spoken = _language_code((reading.options.language or whole.tags.get("language", "")).lower())
    in_language = [file for file in files if spoken and _base(file.language) == _base(spoken)]
    candidates = in_language or [file for file in files if not file.language] or files
    languages = sorted({_base(file.language) for file in candidates})
    if len(languages) > 1 or (spoken and languages[0] not in ("", _base(spoken))):
        fix = f"Add one in {spoken}, or change speech.language" if spoken else "Set speech.language to the spoken one"
        detail = f"its timed text is in {listing(languages)}. {fix}"
        reading.drop(whole.path, "language in doubt", detail)
        return None
    return min(candidates, key=lambda file: list(READERS).index(file.extension))


def _cut(whole: Clip, file: _File, path: str, reading: Reading) -> list[Clip]:
    tags = {**whole.tags, "language": file.language} if file.language else whole.tags
    clips = []
    for marked_up in READERS[file.extension](path, reading):
        cue = without_markup(marked_up, reading.is_speech)
        if reading.is_speech and cue.text and "(" in marked_up.text:
            reading.warn(path, "brackets", f"at {cue.start:g} s, what is in brackets is taken as not spoken")
        if cue.text and cue.end <= cue.start:
            reading.drop(path, "bad row", f"the text at {cue.start:g} s ends at {cue.end:g} s, so it has no audio")
        elif cue.text:
            speaker = cue.speaker or whole.speaker
            clips.append(
                replace(whole, text=cue.text, speaker=speaker, tags=tags, start=cue.start, end=cue.end, duration=0.0)
            )
    if not clips:
        raise BadText(path, "it has no text with times")
    return clips


def _language_code(suffix: str) -> str:
    """`en` for "eng" or "en-orig", `pt-br` for "pt_br", and nothing for "old"."""
    from babel import core, localedata

    language, _, region = suffix.replace("_", "-").partition("-")
    language = core.get_global("language_aliases").get(language, language) if len(language) == 3 else language
    if not (language and localedata.exists(language)):
        return ""
    return f"{language}-{region}" if len(region) == 2 else language


def _base(code: str) -> str:
    return code.partition("-")[0]
