"""Reading a document aloud, and writing sound to a pipe."""

import secrets
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from audiotrain import audio
from audiotrain.audio.encoding import Encoder
from audiotrain.audio.writing import levelled
from audiotrain.checkpoints.loading import load
from audiotrain.commands import generate
from audiotrain.commands.generate import STANDARD_STREAM, GeneratedFile
from audiotrain.models.base import AudioLM
from audiotrain.models.takes import NothingToSay, Take
from audiotrain.models.tts import TTSModel
from audiotrain.text.documents import Cue, Sentence, check_destination, split_document, write_subtitles
from audiotrain.utils import console
from audiotrain.utils.destinations import AUDIO_COMMENT
from audiotrain.utils.errors import UserError
from audiotrain.utils.files import StrPath, binary_stdout

MARKDOWN_SUFFIXES = (".md", ".markdown", ".mdown", ".mkd")
OTHER_SUFFIXES = (".pdf", ".doc", ".docx", ".odt", ".epub", ".pages")
SAVE_AS_TEXT = "Save it as plain text or Markdown, for example with pandoc."
OTHER_DOCUMENTS = {"%PDF": "a PDF", "{\\rtf": "rich text", "<!doctype html": "a web page", "<html": "a web page"}


def stream_to(
    model: StrPath,
    out: StrPath,
    *,
    document: StrPath | None = None,
    text: str = "",
    subtitles: StrPath | None = None,
    format: str | None = None,
    loudness: float | None = -16.0,
    batch_size: int = 8,
    seed: int | None = None,
    overwrite: bool = False,
    load_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> GeneratedFile:
    """Write a document, or else `text`, to `out` as it is made. `document` and `out` may be "-".

    Speech is made a sentence at a time, and each is brought to `loudness`. Music keeps the model's own level.
    The other arguments are those of `generate_files`.
    """
    options = {name: value for name, value in options.items() if value is not None}
    inputs = [model, document, *generate.files_among(options)]
    subtitle_path = Path(subtitles).expanduser() if subtitles else None
    _check_destinations(out, format, subtitle_path, overwrite, inputs)
    generate.check_batch_size(batch_size)
    content = text if document is None else _read_document(document)
    if seed is None:
        seed = secrets.randbelow(generate.SEED_LIMIT)

    bundle = load(model, **(load_options or {}))
    generate.refuse_options_of_other_families(options, bundle, model)
    if isinstance(bundle, TTSModel):
        is_markdown = document == STANDARD_STREAM or str(document).lower().endswith(MARKDOWN_SUFFIXES)
        spoken = _spoken(bundle, content, is_markdown, batch_size, seed, options)
        cues: list[Cue] = []
        samples = _write(out, format, _with_pauses(spoken, bundle.sample_rate, loudness, cues), bundle)
        if subtitle_path:
            write_subtitles(subtitle_path, cues)
    elif document is not None or subtitles:
        raise UserError(f"--document and --subtitles are for speech models, and {model} makes music.")
    else:
        samples = _write(out, format, bundle.play(bundle.take(text, seed=seed, **options)), bundle)
    return GeneratedFile(Path(out), samples / bundle.sample_rate, seed)


def _check_destinations(
    out: StrPath, format: str | None, subtitles: Path | None, overwrite: bool, inputs: list[Any]
) -> None:
    if out != STANDARD_STREAM:
        generate.check_output(Path(out).expanduser(), format, overwrite, inputs)
    elif sys.stdout.isatty():
        raise UserError("--out - writes audio to a pipe, and this is a terminal. Add | ffplay -, or name a file.")
    if subtitles:
        check_destination(subtitles, overwrite, generate.as_paths(inputs))


def _read_document(path: StrPath) -> str:
    if str(path).lower().endswith(OTHER_SUFFIXES):
        raise UserError(f"{path} cannot be read as it is. {SAVE_AS_TEXT}")
    content = generate.read_input(path)
    start = content.lstrip()[:20].lower()
    for signature, kind in OTHER_DOCUMENTS.items():
        if start.startswith(signature.lower()):
            raise UserError(f"{path} is {kind}. {SAVE_AS_TEXT}")
    return content


def _spoken(
    voice: TTSModel, content: str, is_markdown: bool, batch_size: int, seed: int, options: dict[str, Any]
) -> Iterator[tuple[Sentence, np.ndarray]]:
    """Each sentence with its sound. The first is made alone, so that a listener soon hears it."""
    if "duration" in options:
        raise UserError("--duration caps one text, and here each sentence is made apart. Leave it out.")
    sentences = split_document(content, voice.speaking.language, is_markdown)
    batch = list(islice(sentences, 1))
    if not batch:
        raise UserError("There is nothing to say. Give a text or a document with at least one word.")
    noted: set[str] = set()
    letters = sum(map(str.isalnum, content))
    done = 0
    has_spoken = False
    with console.progress("Reading", letters) as advance:
        while batch:
            with console.collect_warnings() as notes:
                takes = [_take(voice, passage, seed + done + n, options) for n, passage in enumerate(batch)]
                sounds = _perform_all(voice, [take for take in takes if take])
            _say_new(notes, noted)
            for passage, take in zip(batch, takes, strict=True):
                advance(sum(map(str.isalnum, passage.text)))
                if take:
                    has_spoken = True
                    yield passage, np.concatenate(sounds[take])
            done += len(batch)
            batch = list(islice(sentences, batch_size))
    if not has_spoken:
        raise UserError("The voice can read none of the text. Use a voice of the text's language.")


def _take(voice: TTSModel, passage: Sentence, seed: int, options: dict[str, Any]) -> Take | None:
    """One line in a foreign script must not cost the hours of a book."""
    try:
        return voice.take(passage.text, seed=seed, **options)
    except NothingToSay as error:
        console.warn(f"{passage.text[:60]!r} is left out. {error}")
        return None


def _perform_all(model: AudioLM, takes: list[Take]) -> dict[Take, list[np.ndarray]]:
    sounds = defaultdict(list)
    while takes:
        for take, samples in model.perform([take for take in takes if take.batch_key == takes[0].batch_key]):
            sounds[take].append(samples)
        takes = [take for take in takes if not take.finished]
    return sounds


def _say_new(notes: list[str], noted: set[str]) -> None:
    for note in notes:
        if note not in noted:
            console.warn(note)
            noted.add(note)


def _with_pauses(
    spoken: Iterable[tuple[Sentence, np.ndarray]],
    rate: int,
    loudness: float | None,
    cues: list[Cue],
) -> Iterator[np.ndarray]:
    """Yield the audio, and add each sentence's times to `cues`."""
    position = 0
    for passage, samples in spoken:
        pause = audio.silence(round(passage.pause * rate))
        start = position + len(pause)
        position = start + len(samples)
        cues.append((start / rate, position / rate, passage.text))
        yield pause
        yield levelled(samples, rate, loudness)


def _write(out: StrPath, format: str | None, blocks: Iterable[np.ndarray], model: AudioLM) -> int:
    """Returns the length in samples."""
    length = 0

    def short_blocks() -> Iterator[np.ndarray]:
        nonlocal length
        for block in blocks:
            length += block.shape[-1]
            for start in range(0, block.shape[-1], audio.BLOCK_FRAMES):
                yield block[..., start : start + audio.BLOCK_FRAMES]

    if out != STANDARD_STREAM:
        audio.write_blocks(Path(out).expanduser(), short_blocks(), model.sample_rate, AUDIO_COMMENT, model.channels)
        return length
    piped_format = {"ogg": "opus"}.get(format or "", format or "wav")
    encoder = Encoder(piped_format, model.sample_rate, model.channels, comment=AUDIO_COMMENT)
    with binary_stdout() as stdout:
        for block in short_blocks():
            stdout.write(encoder.add(block))
            stdout.flush()
        stdout.write(encoder.finish())
    return length
