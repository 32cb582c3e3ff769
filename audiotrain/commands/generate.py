"""`generate`: audio for a text, for each line of a file or for a document, written to files or to a pipe."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from audiotrain import audio
from audiotrain.audio.m4b import BookTags, Cover, as_cover
from audiotrain.audio.reading import in_blocks
from audiotrain.audio.tags import TempoTags
from audiotrain.audio.writing import LOOP_FLAWS, USUAL_SUBTYPE, Encoder, check_format, write_normalised
from audiotrain.checkpoints.loading import load
from audiotrain.commands.narration import Narration, Narrator, Timeline, folder_for_parts, narrate
from audiotrain.corpus.textfiles import read_text_noting_guess, text_of
from audiotrain.models import generation
from audiotrain.models.base import AudioLM
from audiotrain.models.description import FAMILIES
from audiotrain.models.generation import GenerationRequest
from audiotrain.models.tts import TTSModel
from audiotrain.text.books.book import Book
from audiotrain.text.books.reading import BOOK_SUFFIXES, parse_document, read_document
from audiotrain.text.subtitles import Cue, check_destination, write_subtitles
from audiotrain.utils import console
from audiotrain.utils.destinations import AUDIO_COMMENT, check_file, is_unedited_audio
from audiotrain.utils.errors import UserError
from audiotrain.utils.files import StrPath, binary_stdout

STANDARD_STREAM = "-"
BATCH_SIZE = 8  # The default for prompts of music, and for speech that is written as it is made.


class GeneratedFile(NamedTuple):
    path: Path
    seconds: float
    seed: int  # This text alone, with this seed, makes this file again.
    tempo: TempoTags | None = None


def generate_files(
    model: StrPath,
    out: StrPath,
    *,
    text: str = "",
    text_file: StrPath | None = None,
    format: str | None = None,
    loudness: float | None = -16.0,
    batch_size: int | None = None,
    seed: int | None = None,
    overwrite: bool = False,
    load_options: Mapping[str, Any] | None = None,
    on_written: Callable[[GeneratedFile], None] | None = None,
    **options: Any,
) -> list[GeneratedFile]:
    """Write the audio for `text` to the file `out`, or that for each line of `text_file` into the folder `out`.

    `loudness` is in LUFS, and None leaves the level as it is, as a changed recording always does.
    `load_options` go to `load`, and `options` to the
    model's `generate`, apart from those that are None. What can be checked without the model is checked first.
    A file that audiotrain did not generate is replaced only with `overwrite`.
    """
    out = Path(out).expanduser()
    _check_batch_size(batch_size)
    options = {name: value for name, value in options.items() if value is not None}
    texts = read_prompts(text_file) if text_file else [text]
    paths = _numbered_paths(out, len(texts), format or "wav") if text_file else [out]
    inputs = _input_paths(options, model, text_file)
    for path in paths:
        _check_output(path, format, overwrite, inputs)
    seed = generation.typeable_seed(seed)

    loaded = _load(model, load_options, options)
    batch_size = batch_size or (BATCH_SIZE if loaded.makes == "music" else loaded.rows_at_once)
    written = []
    warnings: set[str] = set()
    for start in range(0, len(texts), batch_size):
        with console.distinct_warnings(warnings):
            requests = loaded.take_all(texts[start : start + batch_size], seed=seed + start, **options)
            for path, request in zip(paths[start:], requests, strict=False):
                _check_fit(request, path, format)
        generation.finish(requests, batch_size, loaded.first_row_alone and len(texts) == 1)
        for path, request in zip(paths[start:], requests, strict=False):
            blocks, rate = loaded.read_audio(request), request.sample_rate
            if request.keeps_level:
                seconds = _write_as_made(path, format, blocks, loaded, request)
            else:
                seconds = write_normalised(path, blocks, rate, loudness, request.tags) / rate
            written.append(GeneratedFile(path, seconds, request.seed, request.tags))
            if on_written:
                on_written(written[-1])
    return written


def stream_to(
    model: StrPath,
    out: StrPath,
    *,
    document: StrPath | None = None,
    text: str = "",
    subtitles: StrPath | None = None,
    title: str | None = None,
    author: str | None = None,
    cover: StrPath | None = None,
    format: str | None = None,
    loudness: float | None = -16.0,
    batch_size: int | None = None,
    seed: int | None = None,
    overwrite: bool = False,
    load_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> GeneratedFile:
    """Write the audio for a document, or else for `text`, to `out` as it is made. `document` and `out` may be "-".

    Each chunk of speech is brought to `loudness` by itself. Music keeps the model's own level. `title`, `author` and
    `cover` replace the document's own in an M4B file. The other arguments are those of `generate_files`.
    """
    _check_batch_size(batch_size)
    batch_size = batch_size or BATCH_SIZE
    options = {name: value for name, value in options.items() if value is not None}
    inputs = _input_paths(options, model, document, cover)
    path = None if out == STANDARD_STREAM else Path(out).expanduser()
    subtitle_path = Path(subtitles).expanduser() if subtitles else None

    def check_outputs() -> None:
        if path:
            _check_output(path, format, overwrite, inputs)
        if subtitle_path:
            check_destination(subtitle_path, overwrite, inputs)

    check_outputs()
    if not path and sys.stdout.isatty():
        raise UserError("--out - writes audio to a pipe, and this is a terminal. Add | ffplay -, or name a file.")
    is_audiobook = document is not None and path is not None and audio.output_format(path) == "M4B"
    if not is_audiobook and (title, author, cover) != (None, None, None):
        raise UserError("--title, --author and --cover are for an audiobook. Give a --document and an .m4b --out.")
    book = None if document is None else _read_book(document, title, author)
    picture = _read_cover(cover, book) if book and is_audiobook else None

    loaded = _load(model, load_options, options)
    if not isinstance(loaded, TTSModel) and (book or subtitles):
        raise UserError(f"--document and --subtitles are for speech models, and {model} makes music.")
    if book and "duration" in options:
        raise UserError("--duration caps a --text, and a document is read to its end. Leave it out.")
    narrator = Narrator(cast(TTSModel, loaded), options, loudness, batch_size)

    if book and path:
        with folder_for_parts(path) as folder:
            saved, chapters = narrate(narrator, book, seed, folder)
            check_outputs()  # Hours may have passed, in which the user can save a file under either name.
            tags = BookTags(book.title, book.author, picture, chapters)
            with closing(saved.blocks()) as blocks:
                audio.write_blocks(path, blocks, loaded.sample_rate, AUDIO_COMMENT, tags=tags)
            if subtitle_path:
                write_subtitles(subtitle_path, _by_sentence(saved.cues()))
        return GeneratedFile(Path(out), saved.samples / loaded.sample_rate, saved.parts[0].seed)

    seed = generation.typeable_seed(seed)
    request = None
    if book:
        narration = Narration(narrator, book, seed)
        size, chunks = narration.size, (chunk for _, part in narration.parts() for chunk in part)
    else:
        request = loaded.take(text, seed=seed, **options)
        _check_fit(request, path, format)
        if isinstance(request, generation.SpeechRequest):
            request.loudness = loudness
        size, chunks = request.size, (chunk for chunk in generation.stream(request, batch_size, first_alone=True))
    timeline = Timeline(loaded.sample_rate)
    with console.progress("Reading", size) if loaded.makes == "speech" else nullcontext() as advance:
        samples = timeline.follow(chunks, advance) if advance else (chunk.samples for chunk in chunks)
        seconds = _write_as_made(out, format, samples, loaded, request)
    if subtitle_path:
        write_subtitles(subtitle_path, _by_sentence(timeline.cues))
    return GeneratedFile(Path(out), seconds, seed, request.tags if request else None)


def _by_sentence(cues: Iterable[Cue]) -> Iterator[Cue]:
    """A cue for each sentence. Sentences that were spoken as one chunk share its time in proportion to their length."""
    whole: list[Cue] = []
    for start, end, lines in cues:
        if lines:
            whole.append((start, end, lines))
        else:  # A sentence goes on.
            whole[-1] = (whole[-1][0], end, whole[-1][2])
    for start, end, lines in whole:
        sentences = lines.split("\n")
        ends = list(accumulate(map(len, sentences), initial=0))
        times = [start + (end - start) * characters / ends[-1] for characters in ends]
        yield from ((*span, sentence) for span, sentence in zip(pairwise(times), sentences, strict=True))


def _write_as_made(
    out: StrPath, format: str | None, blocks: Iterable[np.ndarray], model: AudioLM, request: GenerationRequest | None
) -> float:
    """Write to a file or to standard output, and return the length in seconds. A document has no single request."""
    rate, channels = (request or model).sample_rate, (request or model).channels
    tempo, subtype = (request.tags, request.subtype) if request else (None, USUAL_SUBTYPE)
    length = 0

    def counted_blocks() -> Iterator[np.ndarray]:
        nonlocal length
        for block in blocks:
            length += block.shape[-1]
            yield from in_blocks(block)

    if out != STANDARD_STREAM:
        path = Path(out).expanduser()
        audio.write_blocks(path, counted_blocks(), rate, AUDIO_COMMENT, channels, tempo=tempo, subtype=subtype)
        return length / rate
    whole = bool(tempo and tempo.bars)  # Only then can the header state the exact length.
    encoder = Encoder(_piped_format(format), rate, channels, whole, AUDIO_COMMENT, tempo, subtype)
    with binary_stdout() as stdout:
        for block in counted_blocks():
            stdout.write(encoder.add(block))
            stdout.flush()
        stdout.write(encoder.finish())
    return length / rate


def _piped_format(format: str | None) -> str:
    return "opus" if format == "ogg" else format or "wav"


def _check_fit(request: GenerationRequest, path: Path | None, format: str | None) -> None:
    """Before any work, say what the output's format will do to an exact length, a loop or a user's own samples."""
    if path:
        check_format(path, request.sample_rate)
    name = audio.output_format(path).lower() if path else _piped_format(format)
    tempo = request.tags
    if tempo and tempo.loop and name in LOOP_FLAWS:
        console.warn(f"{LOOP_FLAWS[name]}. Only WAV and FLAC loop exactly.")
    elif tempo and tempo.bars and name in ("mp3", "m4b", "opus"):
        console.warn(f"{LOOP_FLAWS[name]}. WAV and FLAC are exact to the sample.")
    if request.keeps_level and name not in ("wav", "flac"):
        console.warn(f"{name.upper()} is lossy, so it changes all of the recording a little. WAV and FLAC do not.")
    elif request.subtype in ("PCM_32", "FLOAT", "DOUBLE") and (name == "flac" or not path):
        console.warn("the recording's samples are rounded to 24 bits. A WAV file would keep them as they are.")


# Reading the input, and checking the arguments


def _standard_input() -> bytes:
    if sys.stdin.isatty():
        console.warn("type the text, and end it with Ctrl-D.")
    return sys.stdin.buffer.read()


def _read_book(path: StrPath, title: str | None, author: str | None) -> Book:
    if path == STANDARD_STREAM:
        book, name = parse_document("standard input", _standard_input(), is_markdown=True), "Untitled"
    else:
        book, name = read_document(path), Path(path).stem
    return replace(book, title=title or book.title.strip() or name, author=book.author if author is None else author)


def _read_cover(path: StrPath | None, book: Book) -> Cover | None:
    """The picture at `path`, or else the book's own."""
    formats = "a JPEG, PNG, GIF or WebP picture"
    if path is None:
        cover = as_cover(book.cover)
        if book.cover and not cover:
            console.warn(f"the book's cover is left out, since it is not {formats}. Give one with --cover.")
        return cover
    try:
        cover = as_cover(Path(path).expanduser().read_bytes())
    except OSError as error:
        raise UserError(f"The cover {path} cannot be read: {error.strerror}. Check its path.") from error
    if not cover:
        raise UserError(f"The cover {path} is not {formats}. Save it as one of those.")
    return cover


def read_prompts(path: StrPath) -> list[str]:
    if os.fspath(path).lower().endswith(BOOK_SUFFIXES):
        raise UserError(
            f"--text-file takes plain text with one prompt on each line, and {path} is a document. "
            "To read it aloud, use generate --document."
        )
    if path == STANDARD_STREAM:
        content = text_of(
            "standard input", _standard_input(), None, lambda guess: console.warn(f"the input is {guess}.")
        )
    else:
        content = read_text_noting_guess(path)
    prompts = [line.strip() for line in content.split("\n") if line.strip()]
    if not prompts:
        raise UserError(f"{path} has no text. Put one prompt on each line.")
    return prompts


def _numbered_paths(folder: Path, files: int, extension: str) -> list[Path]:
    """Files are never named by their prompts, which may hold anything."""
    if folder.is_file() or folder.suffix.lower() in audio.WRITABLE:
        raise UserError(f"With --text-file, --out is a folder for {files} files, and {folder} names a file.")
    return [folder / f"{number:04d}.{extension}" for number in range(files)]


def _check_batch_size(batch_size: int | None) -> None:
    if batch_size is not None and batch_size < 1:
        raise UserError(f"--batch-size must be 1 or more, not {batch_size}.")


def _check_output(path: Path, format: str | None, overwrite: bool, inputs: Sequence[Path]) -> None:
    format_of_path = audio.output_format(path).lower()
    if format and format != format_of_path:
        raise UserError(f"--format {format} and --out {path} disagree. For one file, its extension is enough.")
    check_file(path, is_unedited_audio, overwrite, inputs)


def _input_paths(options: Mapping[str, Any], *others: StrPath | None) -> list[Path]:
    """The files that the command reads, which no output may replace."""
    sources = [*others, *map(options.get, ("prompt_audio", "lexicon", "melody", "input"))]
    sources += options.get("conditions", {}).values()
    return [Path(source).expanduser() for source in sources if isinstance(source, str | os.PathLike)]


def _load(source: StrPath, load_options: Mapping[str, Any] | None, option_names: Iterable[str]) -> AudioLM:
    """Load a model, and refuse the options of other families. The model itself refuses those of no family."""
    model = load(source, mmap=True, **(load_options or {}))
    for name in option_names:
        owners = [family for family in FAMILIES.values() if name in family.family_options()]
        if not owners or name in model.family_options():
            continue
        flag = "--" + name.replace("_", "-")
        if owners[0].makes == model.makes:
            raise UserError(f"{flag} needs a model from {owners[0].solvers}, and {source} is not one.")
        raise UserError(f"{flag} is for {owners[0].makes} models, and {source} makes {model.makes}.")
    return model
