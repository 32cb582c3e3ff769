"""Reading a folder of audio that has no manifest: captions from sidecar files, and speakers from folder names."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import takewhile

from audiotrain.corpus.clip import Clip
from audiotrain.corpus.fields import DATE, MOOD, BadField, clean, clean_record, clip_from, split_of
from audiotrain.corpus.reading import Reading
from audiotrain.corpus.textfiles import BadText, parse_json
from audiotrain.corpus.timed import Cue, TimedTexts, are_words, holds_times, segments_in
from audiotrain.corpus.walking import Tree, folded, is_audio, stem_of
from audiotrain.utils.errors import listing

# If a recording has several text sidecars, the first listed wins.
TEXT_ENDINGS = (".normalized.txt", ".txt", ".lab", ".original.txt")
TRANSCRIPT_ENDINGS = (".transcript.txt", "_transcript.txt")
CAPTION_ENDINGS = (".caption.txt", "_caption.txt", ".prompt.txt", "_prompt.txt", ".description.txt", ".caption")
SPEECH_ENDINGS = (*TRANSCRIPT_ENDINGS, *TEXT_ENDINGS, *CAPTION_ENDINGS)
MUSIC_ENDINGS = (*CAPTION_ENDINGS, *TEXT_ENDINGS, *TRANSCRIPT_ENDINGS)  # Beside a caption, `song.txt` holds lyrics.
SONG_SECTION = re.compile(r"^ *\[(verse|chorus|bridge|intro|outro|hook)[^\]]*\] *$", re.IGNORECASE | re.MULTILINE)

LIBRI_PATH = re.compile(r"/(\d+)/(\d+)/\1[-_]\2[-_][\d_]+\.\w+$")  # SPEAKER/CHAPTER/SPEAKER_CHAPTER_NUMBER.wav
CONTAINER = re.compile(r"wavs?\d*|audios?|clips?|flac|mp3s?|data|dataset|recordings?|raw|sliced|output", re.IGNORECASE)
# One person's recordings are often divided among folders with such names.
NOT_A_PERSON = re.compile(
    r"[\W\d_]*"
    r"|(.*[\W_])?(session|chapter|ch|book|part|day|take|batch|disc|disk|cd|set|vol|volume|episode|ep|week|lesson)"
    r"([\W_]*\d.*|[\W_]+(\w|one|two|three|four|five))"
    r"|(mon|tues|wednes|thurs|fri|satur|sun)day|old|new|extra|more|retakes|digits|letters|numbers|words|sentences"
    f"|{MOOD.pattern}"
    r"|general|chat|news|dialogues?|questions|stories|phrases|commands"  # Topics.
    r"|\d+[-_]\d+([\W_].*)?"  # A range of prompts.
    r"|(?-i:[a-z]{2}[-_][A-Z]{2})",  # A language, such as en-US.
    re.IGNORECASE,
)


def read_audio_files(tree: Tree, root: str, reading: Reading, only: str | None = None) -> Iterator[Clip]:
    """The clips of each audio file in a tree, or of `only` the file of that name. LibriTTS is such a tree."""
    options = reading.options
    text_endings = TEXT_ENDINGS if options.first_release else SPEECH_ENDINGS if reading.is_speech else MUSIC_ENDINGS
    for folder, names in tree:
        audio_names = [name for name in ([only] if only else names) if is_audio(name)]
        if not audio_names:
            continue
        librispeech_files = [os.path.join(folder, name) for name in names if name.endswith(".trans.txt")]
        lines = (line.partition(" ") for file in librispeech_files for line in reading.lines(file))
        transcripts = {stem: clean(text) for stem, _, text in lines}
        split = reading.guess_split(os.path.relpath(folder, root).split(os.sep))
        sidecars = _Sidecars(folder, names, options.first_release)
        timed_texts = None if options.whole_files or options.first_release else TimedTexts(folder, names, reading)
        if timed_texts and timed_texts.unmatched and not only:
            example = timed_texts.unmatched[0]
            reading.note(f"timed text is read only if it is named as its recording, unlike {example}", topic="untimed")

        for name in audio_names:
            clip = Clip(os.path.join(folder, name), transcripts.get(os.path.splitext(name)[0], ""))
            json_path = sidecars.find(name, (".json",))
            segments = add_json_sidecar(clip, json_path, reading) if json_path else []
            if segments is None:
                continue
            if text_path := sidecars.find(name, text_endings):
                add_text_sidecar(clip, text_path, reading)
            clip.split = clip.split or split
            if options.guess_speakers is not False and (libri_path := LIBRI_PATH.search(clip.path)):
                clip.speaker = libri_path[1]
                undo = "datasource.guess.speakers=false for none"
                reading.note(f"speakers are taken from the folders, as in LibriTTS ({undo})")
            if options.whole_files:
                clip.start, clip.end = 0.0, None
            yield from timed_texts.cut(clip, json_path, segments) if timed_texts else [clip]


class _Sidecars:
    """Finds an audio file's sidecars among the files of its folder, ignoring letter case."""

    def __init__(self, folder: str, names: list[str], first_release: bool = False) -> None:
        self._folder = folder
        self._by_folded_name = {folded(name): name for name in names}
        self._names = set() if first_release else set(names)  # The first release never preferred the exact case.
        self._audio_stems = {stem_of(name) for name in self._names if is_audio(name)}

    def find(self, audio_name: str, endings: tuple[str, ...]) -> str:
        """The path of the sidecar with the first of these endings, or an empty string."""
        own_stem = stem_of(audio_name)
        for ending in endings:
            for wanted in (audio_name + ending, own_stem + ending):  # Both `song.wav.txt` and `song.txt`.
                if name := wanted if wanted in self._names else self._by_folded_name.get(folded(wanted)):
                    stem = name.rpartition(".")[0]
                    if stem == own_stem or stem not in self._audio_stems:  # `AM.txt` is not for `Am.wav` too.
                        return os.path.join(self._folder, name)
        return ""


def add_text_sidecar(clip: Clip, path: str, reading: Reading) -> None:
    """Take a clip's text from a text file, if it has none."""
    if clip.text:
        return
    try:
        text = reading.text(path)
    except BadText as error:
        reading.warn(path, "bad sidecar", error.cause)
        return
    if reading.options.first_release or not (holds_times(text) or SONG_SECTION.search(text)):
        clip.text = clean(text)
    elif not holds_times(text):
        reading.warn(path, "lyrics", "lyrics are not a caption. Describe the sound in NAME.caption.txt")


def add_json_sidecar(clip: Clip, path: str, reading: Reading) -> list[Cue] | None:
    """Fill in what a clip lacks from a JSON object, which takes the same fields as a table's row.

    Returns the segments that the sidecar cuts the recording into, which are usually none. None drops the clip.
    """
    try:
        record = parse_json(path, reading.text(path))
        segments = segments_in(record)
        if not (segments or isinstance(record, dict)):
            raise BadText(path, "it is not a JSON object")
    except BadText as error:
        reading.warn(path, "bad sidecar", error.cause)
        return []

    fields = reading.with_standard_names(clean_record(record) if isinstance(record, dict) else {})
    if reading.options.first_release:
        fields = {name: value for name, value in fields.items() if name not in ("split", "start", "end", "weight")}
    try:
        described = clip_from(clip.path, fields, reading.text_field(fields), reading.options.first_release)
    except BadField as error:
        reading.drop(clip.path, "bad sidecar", f"in {os.path.basename(path)}, {error}")
        return None
    clip.text = clip.text or described.text
    clip.speaker = clip.speaker or described.speaker
    clip.split = clip.split or described.split
    clip.tags = {**described.tags, **clip.tags}
    if clip.weight == 1:
        clip.weight = described.weight
    if not clip.is_segment:
        clip.start, clip.end = described.start, described.end

    # Beside the clip's own text, a single segment adds nothing, and single words are only an alignment.
    if segments and not clip.is_segment and not (clip.text and (len(segments) == 1 or are_words(segments))):
        return segments
    if not clip.text:
        reading.warn(path, "no description", "the caption is made from whatever tags there are")
    return []


def speakers_from_folders(clips: Sequence[Clip], folders: Sequence[str], root: str | None, reading: Reading) -> None:
    """If speech names no speaker, name each clip's after its entry in `folders`. Mixed sources have no `root`."""
    forced = reading.options.guess_speakers
    is_wanted = reading.is_speech if forced is None else forced
    if not is_wanted or reading.options.first_release or any(clip.speaker for clip in clips):
        return
    paths = {}  # For each folder, the parts of its path that could be a person's name.
    for folder in set(folders):
        parts = (os.path.relpath(folder, root) if root else folder).split(os.sep)
        parts = [DATE.sub("", part).strip(" _-") or part for part in parts]  # alice_2024-03-01 is Alice's.
        paths[folder] = [
            clean(part) for part in parts if not (part == "." or split_of(part) or CONTAINER.fullmatch(part))
        ]
    shared_levels = len(list(takewhile(lambda level: len(set(level)) == 1, zip(*paths.values(), strict=False))))
    names = {folder: parts[shared_levels] if len(parts) > shared_levels else "" for folder, parts in paths.items()}
    speakers = sorted(set(names.values()) - {""})
    if not speakers:
        return

    shown = listing(speakers, most=4)
    if forced or (all(names.values()) and not any(map(NOT_A_PERSON.fullmatch, speakers))):
        for clip, folder in zip(clips, folders, strict=True):
            clip.speaker = names[folder]
        reading.note(f"speakers are taken from the folders {shown}. For one voice: datasource.guess.speakers=false")
    else:
        reading.note(f"the folders {shown} are read as one voice. If each is a speaker: datasource.guess.speakers=true")
