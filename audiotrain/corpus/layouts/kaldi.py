"""Kaldi's and ESPnet's data folders: `wav.scp`, `text`, `utt2spk` and perhaps `segments`, joined by id."""

import os
from collections.abc import Iterator

from audiotrain.corpus.clip import Clip
from audiotrain.corpus.fields import BadField, clean, number
from audiotrain.corpus.finder import Finder
from audiotrain.corpus.reading import Reading

COMMAND = "is a shell command, and commands are never run. Write its audio to a file, and list that file instead"


def manifests(folder: str, names: list[str]) -> list[str]:
    return [os.path.join(folder, name) for name in names if name.lower() == "wav.scp"][:1]


def read(path: str, reading: Reading) -> Iterator[Clip]:
    folder = os.path.dirname(path)
    paths = {name: os.path.join(folder, name) for name in ("text", "utt2spk", "segments")}
    recordings = _by_id(path, reading)
    texts, speakers, segments = (_by_id(file, reading) for file in paths.values())
    utterances = segments or {name: (place, name) for name, (place, _) in recordings.items()}
    finder = Finder(folder, from_project_root=True)
    for name, (place, entry) in utterances.items():
        recording, *times = entry.split() or [""]
        if recording not in recordings:
            reading.drop(paths["segments"], "orphan", f"{place}: {name} is in {recording}, which wav.scp lacks")
            continue
        listed_at, file = recordings[recording]
        if file.endswith("|"):
            reading.drop(path, "shell command", f"{listed_at}: {recording} {COMMAND}")
        elif found := reading.find(finder, file.strip('"'), path, listed_at):
            clip = Clip(found, clean(texts.get(name, ("", ""))[1]), clean(speakers.get(name, ("", ""))[1]))
            try:
                if len(times) == 1:
                    raise BadField("a segment needs a start and an end")
                if times:
                    clip.start = number("start", times[0])
                    clip.end = None if times[1] in ("-1", "-1.0") else number("end", times[1])
                elif segments:
                    reading.warn(paths["segments"], "no times", f"{place}: {name} is taken as the whole recording")
                yield clip
            except BadField as error:
                reading.drop(paths["segments"], "bad row", f"{place}: {error}")
    for file, entries in ((paths["text"], texts), (paths["utt2spk"], speakers)):
        for name, (place, _) in entries.items():
            if name not in utterances and (entries is texts or name not in texts):
                reading.drop(file, "orphan", f"{place}: {name} has no audio in {'segments' if segments else 'wav.scp'}")
    used = {entry.split()[0] for _, entry in utterances.values() if entry}
    for name, (place, _) in recordings.items():
        if name not in used:
            reading.drop(path, "orphan", f"{place}: {name} has no segment")


def _by_id(path: str, reading: Reading) -> dict[str, tuple[str, str]]:
    """Each id's place and the rest of its line. A file that is not there has none."""
    entries: dict[str, tuple[str, str]] = {}
    for at, line in enumerate(reading.lines(path) if os.path.isfile(path) else [], 1):
        if parts := line.split(None, 1):
            name, rest = clean(parts[0]), "".join(parts[1:]).strip()
            if name in entries:
                reading.drop(path, "bad row", f"line {at} repeats the id {name} of {entries[name][0]}")
            else:
                entries[name] = (f"line {at}", rest)
    return entries
