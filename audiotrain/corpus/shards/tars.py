"""WebDataset's tar files, Emilia's among them: members that share a name are one clip's audio, fields and text."""

import os
import tarfile
from collections.abc import Iterator
from typing import BinaryIO

from audiotrain.audio import Member
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.fields import clean, clean_record
from audiotrain.corpus.json_files import parse_json
from audiotrain.corpus.names import stem_of
from audiotrain.corpus.reading import Reading
from audiotrain.corpus.textfiles import GZIP_SIGNATURE, BadText
from audiotrain.corpus.walking import HIDDEN, is_audio

TEXT_ENDINGS = (".normalized.txt", ".transcript.txt", ".caption.txt", ".txt", ".text", ".lab", ".transcript")
SIDECAR_ENDINGS = (".json", *TEXT_ENDINGS)
MAX_SIDECAR_BYTES = 1 << 24
NEMO_MANIFEST = "tarred_audio_manifest.json"


def read_tar(path: str, reading: Reading) -> Iterator[Clip]:
    members, sidecars = _contents(path, reading)
    listed = _nemo_rows(os.path.dirname(path), reading)
    for member in members:
        try:
            fields = _fields_of(member, sidecars, reading)
        except BadText as error:
            reading.warn(error.path, "bad sidecar", error.cause)
            fields = {}
        for row in listed.get(member.name, [{}]):
            clip = reading.clip(str(member), reading.with_usual_names(row | fields), path, member.name)
            if clip:
                clip.member = member
                yield clip


def _contents(path: str, reading: Reading) -> tuple[list[Member], dict[str, bytes]]:
    """The audio members, and the content of the others by name, up to any damage. No audio is read."""
    members: dict[str, Member] = {}
    sidecars = {}
    with open(path, "rb") as file:
        for entry in _whole_entries(path, file, reading):
            name = entry.name.removeprefix("./")
            if not entry.isreg() or entry.issparse() or HIDDEN.fullmatch(name.rpartition("/")[2]):
                continue
            if name in members:
                reading.warn(f"{path}::{name}", "duplicate", "two members have that name, and the later is read")
            if is_audio(name):
                members[name] = Member(path, name, entry.offset_data, entry.size)
            elif name.endswith(SIDECAR_ENDINGS) and entry.size <= MAX_SIDECAR_BYTES:
                file.seek(entry.offset_data)
                sidecars[name] = file.read(entry.size)
    return list(members.values()), sidecars


def _whole_entries(path: str, file: BinaryIO, reading: Reading) -> Iterator[tarfile.TarInfo]:
    size = os.fstat(file.fileno()).st_size
    if file.read(2) == GZIP_SIGNATURE or not path.lower().endswith(".tar"):
        reading.drop(path, "compressed shard", "it cannot be read in place. Make it a plain .tar, as gunzip does")
        return
    file.seek(0)
    whole = 0
    try:
        with tarfile.TarFile(fileobj=file) as tar:
            for entry in tar:
                if entry.offset_data + entry.size > size:
                    break
                whole += 1
                yield entry
            # tarfile takes a cut or a damaged header for the archive's end, which is truly a block of zeros.
            file.seek(tar.offset)
            is_whole = file.read(tarfile.BLOCKSIZE) == bytes(tarfile.BLOCKSIZE)
    except tarfile.TarError:
        is_whole = False
    if not is_whole:
        reading.drop(path, "truncated", f"the shard breaks off after {whole:,} whole members. Download it again")


def _fields_of(member: Member, sidecars: dict[str, bytes], reading: Reading) -> dict[str, str]:
    folder, slash, name = member.name.rpartition("/")
    stems = (member.name, stem_of(member.name), folder + slash + name.partition(".")[0])

    def sidecar(endings: tuple[str, ...]) -> tuple[str, str]:
        """The name and the text of the first that is there."""
        for candidate in (stem + ending for ending in endings for stem in stems):
            if candidate in sidecars:
                shown = f"{member.shard}::{candidate}"
                return shown, reading.decoded(shown, sidecars[candidate])
        return "", ""

    json_name, json_text = sidecar((".json",))
    record = parse_json(json_name, json_text) if json_name else {}
    if not isinstance(record, dict):
        raise BadText(json_name, "it is not a JSON object")
    _, text = sidecar(TEXT_ENDINGS)
    return clean_record(record) | ({"text": clean(text)} if text.strip() else {})


def _nemo_rows(folder: str, reading: Reading) -> dict[str, list[dict[str, str]]]:
    """NeMo keeps the fields of all its shards' members in one manifest."""
    manifest = os.path.join(folder, NEMO_MANIFEST)
    if manifest not in reading.rows_by_member:
        rows = reading.rows_by_member[manifest] = {}
        for _, record in reading.records(manifest) if os.path.isfile(manifest) else ():
            rows.setdefault(str(record.get("audio_filepath")), []).append(clean_record(record))
    return reading.rows_by_member[manifest]
