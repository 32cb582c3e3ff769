"""Timed text that cuts a long recording into clips: subtitles, Audacity labels, TextGrids and ASR output."""

import html
import os
import re
import statistics
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

from audiotrain.corpus.clip import Clip
from audiotrain.corpus.fields import BadField, clean, parse_number
from audiotrain.corpus.reading import Reading
from audiotrain.corpus.textfiles import BadText
from audiotrain.corpus.walking import folded, is_audio, stem_of
from audiotrain.utils.errors import first_line, listing

EXTENSIONS = ("srt", "vtt", "txt", "textgrid", "json")  # If a recording has several files, the first listed wins.
# What may stand between a recording's name and the extension, as in talk.en-US.sdh.srt.
SUFFIXED = re.compile(
    r"(.+?)[._-](?:([a-z]{2,3}(?:[-_][a-z\d]{2,4})?)(?:[.-](?:sdh|cc|orig|auto|default)|-[\w-]{11})*|labels)"
)
PAUSE_SECONDS = 0.3  # Single words are joined into phrases, up to a pause of this length.
MAX_PHRASE_SECONDS = 15.0


class Cue(NamedTuple):
    """A stretch of a recording, in seconds, with its text."""

    start: float
    end: float
    text: str
    speaker: str = ""


class TimedFile(NamedTuple):
    path: str
    extension: str
    language: str = ""


class TimedTexts:
    """The timed text files of one folder, matched to its recordings by name."""

    def __init__(self, folder: str, names: list[str], reading: Reading) -> None:
        self._reading = reading
        self._by_recording: dict[str, list[TimedFile]] = defaultdict(list)
        self.unmatched: list[str] = []  # The files that are named after no recording.
        recordings = {folded(recording) for name in filter(is_audio, names) for recording in (name, stem_of(name))}
        for name in names:
            stem, _, extension = folded(name).rpartition(".")
            if extension not in EXTENSIONS or extension == "json":  # JSON is read as a sidecar.
                continue
            path = os.path.join(folder, name)
            if stem in recordings:
                self._by_recording[stem].append(TimedFile(path, extension))
                continue
            suffixed = SUFFIXED.fullmatch(stem)
            if suffixed and suffixed[1] in recordings and (not suffixed[2] or _language_code(suffixed[2])):
                self._by_recording[suffixed[1]].append(TimedFile(path, extension, _language_code(suffixed[2] or "")))
            elif extension != "txt" or stem.startswith("label"):
                self.unmatched.append(path)

    def cut(self, whole: Clip, json_path: str, segments: list[Cue]) -> list[Clip]:
        """The clips that a recording's timed text gives, or the whole recording if it has none.

        `segments` are those of the recording's JSON sidecar, if it has any.
        """
        name = os.path.basename(whole.path)
        files = [file for recording in (name, stem_of(name)) for file in self._by_recording.get(folded(recording), ())]
        files += [TimedFile(json_path, "json")] if segments else []
        files = [file for file in files if self._applies(file, whole)]
        if not files:
            return [whole]
        file = self._in_spoken_language(files, whole)
        if file is None:
            return []
        reading = self._reading
        name = os.path.basename(file.path)
        try:
            if file.extension == "json":
                cues = _usable_segments(file.path, segments, reading)
            else:
                read = {"txt": _read_timed_lines, "textgrid": _read_textgrid}.get(file.extension, _read_subtitles)
                cues = read(file.path, reading.text(file.path), reading)
        except BadText as error:
            reading.drop(whole.path, "bad sidecar", f"{name}: {error.cause}")
            return []

        if file.language:
            whole = replace(whole, tags={**whole.tags, "language": file.language})
        clips = []
        for cue in cues:
            start, end, text, speaker = _without_markup(cue, reading.is_speech)
            if text and reading.is_speech and "(" in cue.text:
                reading.warn(file.path, "brackets", f"at {start:g} s, what is in brackets is taken as not spoken")
            if text and end <= start:
                reading.drop(file.path, "bad row", f"the text at {start:g} s ends at {end:g} s, so it has no audio")
            elif text:
                speaker = speaker or whole.speaker
                clips.append(replace(whole, text=text, speaker=speaker, start=start, end=end, duration=0.0))
        if clips:
            reading.note(f"recordings are cut by the timed text beside them, such as {name}", topic="timed text")
        else:
            reading.drop(whole.path, "bad sidecar", f"{name}: it has no text with times")
        return clips

    def _applies(self, file: TimedFile, whole: Clip) -> bool:
        # Beside a song's caption, subtitles are lyrics. Beside a transcript, a TextGrid is only its alignment.
        if whole.text and (file.extension == "textgrid" or not self._reading.is_speech):
            return False
        if file.extension != "txt":
            return True
        if whole.text and not file.language and "labels" not in os.path.basename(file.path).lower():
            return False  # The clip's text came from this file, and a large corpus should not open each file twice.
        try:
            return holds_times(self._reading.trial().text(file.path))
        except BadText:
            return False  # It has already been reported as a bad sidecar.

    def _in_spoken_language(self, files: list[TimedFile], whole: Clip) -> TimedFile | None:
        """Subtitles in several languages are translations, and only one of them is what is said."""
        spoken = _language_code((self._reading.options.language or whole.tags.get("language", "")).lower())
        base = spoken.partition("-")[0]  # Without its region.
        in_language = [file for file in files if base and file.language.partition("-")[0] == base]
        candidates = in_language or [file for file in files if not file.language] or files
        languages = sorted({file.language.partition("-")[0] for file in candidates})
        if len(languages) > 1 or (base and languages[0] not in ("", base)):
            fix = f"Add one in {spoken}, or change speech.language" if base else "Set speech.language to the spoken one"
            self._reading.drop(whole.path, "language in doubt", f"its timed text is in {listing(languages)}. {fix}")
            return None
        return min(candidates, key=lambda file: EXTENSIONS.index(file.extension))


def _language_code(suffix: str) -> str:
    """`en` for "eng" or "en-orig", `pt-br` for "pt_br", and an empty string for "old"."""
    from babel import core, localedata

    language, _, region = suffix.replace("_", "-").partition("-")
    language = core.get_global("language_aliases").get(language, language) if len(language) == 3 else language
    if not (language and localedata.exists(language)):
        return ""
    return f"{language}-{region}" if len(region) == 2 else language


def _as_phrases(words: list[Cue]) -> list[Cue]:
    """Join single words, up to each pause or change of speaker."""
    phrases = words[:1]
    for word in words[1:]:
        last = phrases[-1]
        continues = last.speaker == word.speaker and word.start - last.end < PAUSE_SECONDS
        if continues and word.end - last.start <= MAX_PHRASE_SECONDS:
            phrases[-1] = last._replace(end=word.end, text=f"{last.text} {word.text}")
        else:
            phrases.append(word)
    return phrases


# Removing what nobody said

VOICE_TAG = re.compile(r"<v(?:\.[\w.-]+)? +([^>]+)>")
MARKUP = re.compile(r"<rt>.*?</rt>|</?[A-Za-z][^<>]*>|\{\\[^{}]*\}|\{/?[biu]\}|[\u200e\u200f\u202a-\u202e]")
SOUND_CAPTION = re.compile(r"\[[^\]]*\]|\([^)]*\)|（[^）]*）|\*[^*]*\*|[♪♫].*[♪♫]|[♪♫]", re.DOTALL)
TURN_MARK = re.compile(r"^\s*(?:[-–—](?!\d)|>>+)\s*", re.MULTILINE)
LEADING_NAME = re.compile(r"\s*(?:\[([^\]]{1,30})\]|([A-Z][A-Z\d_ .'-]{1,24})):\s")  # ANNA: or [SPEAKER_00]:
SPEAKER_LABEL = re.compile(r"\[([^\]]{1,30})\]:|\[?\b((?i:speaker)[_ ]?\d+)(?:\]|:)")
EVENTS = (
    "noises?|laugh(?:s|ter|ing)?|chuckles?|cough(?:s|ing)?|breath(?:s|ing)?|sighs?|music|applause|silence|sil|pause"
    "|disfluency|hesitation|filler|unclear|inaudible|unintelligible|crosstalk|unk|spn|blank_audio|lipsmack|throat"
    "|musik|musique|m[uú]sica|bruit|rires?|ruido|risas?|geräusch|lachen"
)
EVENT_TAG = rf"[\[<{{](?:[a-z]+[ _-])?(?:{EVENTS})(?: [\d:]+)?/?[\]>}}]|\((?:{EVENTS})\)"
TIME_STAMP = r"\[\d+(?::\d\d){1,2}(?:[.,]\d+)?(?: *-+>? *[\d:.,]+)?\]|\(\d+:\d\d:\d\d\)"
ANNOTATION = re.compile(rf"(?:{SPEAKER_LABEL.pattern}|(?i:{EVENT_TAG})|{TIME_STAMP})")
STRANDED_PUNCTUATION = re.compile(r"^[ ,.;:]+| (?=[,.](?:\s|$))")


def without_annotations(transcript: str) -> tuple[str, list[str]]:
    """A transcript without its tags for noises, times and speakers, and the speakers that those tags named.

    Other words in brackets stay, since an audiobook's reader says them.
    """
    if not ANNOTATION.search(transcript):
        return transcript, []
    speakers = dict.fromkeys(match[1] or match[2] for match in SPEAKER_LABEL.finditer(transcript))
    spoken = STRANDED_PUNCTUATION.sub("", " ".join(ANNOTATION.sub(" ", transcript).split()))
    return spoken if any(map(str.isalnum, spoken)) else "", list(speakers)


def _without_markup(cue: Cue, is_speech: bool) -> Cue:
    """A speaker named in the text becomes the cue's speaker. For speech, captions of sounds are removed too."""
    voices = set(VOICE_TAG.findall(cue.text))
    speaker = voices.pop() if len(voices) == 1 else cue.speaker
    text = TURN_MARK.sub("", html.unescape(MARKUP.sub("", cue.text)))
    if is_speech:
        name = LEADING_NAME.match(text)
        if name and not text[name.end() :].isupper():  # Some subtitles are in capitals throughout.
            speaker = speaker or name[1] or name[2]
            text = text[name.end() :]
        text = SOUND_CAPTION.sub(" ", text)
    text = clean(text) if any(map(str.isalnum, text)) else ""
    return cue._replace(text=text, speaker=clean(html.unescape(speaker)))


# SubRip and WebVTT

NOT_CUES = ("WEBVTT", "NOTE", "STYLE", "REGION")
WORD_TIME = re.compile(r"<\d[\d:.]+>")
TAG = re.compile(r"<[^<>]*>")


def _read_subtitles(path: str, text: str, reading: Reading) -> list[Cue]:
    import pysubs2

    text, word_times = WORD_TIME.subn("", text)
    kind = "vtt" if text.lstrip().startswith("WEBVTT") else "srt"
    cues = []
    # One block at a time, because pysubs2 appends any note, cue name or broken time to the previous cue.
    for block in re.finditer(r"(?:.+\n?)+", text):
        arrows = block[0].count("-->")
        if block[0].startswith(NOT_CUES) and not arrows:
            continue
        events = pysubs2.SSAFile.from_string(block[0], kind, keep_html_tags=True)
        if len(events) == max(arrows, 1):
            cues += [Cue(event.start / 1000, event.end / 1000, event.text.replace("\\N", "\n")) for event in events]
        elif arrows or any(map(str.isalpha, block[0])):
            line = text.count("\n", 0, block.start()) + 1
            reading.drop(path, "bad row", f"the text at line {line} has no times such as 00:01:02,500 --> 00:01:04,000")

    spoken: list[Cue] = []
    if word_times:  # Automatic captions scroll, so each cue starts with the last line of the previous cue.
        previous: list[str] = []
        for cue in cues:
            lines = [line.strip() for line in TAG.sub("", cue.text).splitlines() if line.strip()]
            spoken.append(cue._replace(text=" ".join(lines[1:] if lines[:1] == previous[-1:] else lines)))
            previous = lines
        return spoken
    # Karaoke subtitles repeat a line for each of its words, with that word highlighted.
    for _, same_words in groupby(cues, key=lambda cue: TAG.sub("", cue.text)):
        repeats = list(same_words)
        is_karaoke = len({cue.text for cue in repeats}) > 1
        spoken += [repeats[0]._replace(end=repeats[-1].end)] if is_karaoke else repeats
    return spoken


# Plain text with times: Audacity's labels, subtitles, or a recogniser's console output

CHARACTERS_SEARCHED = 2000  # A title or a damaged line may come first.
AUDACITY_LABEL = re.compile(r"^ *(\d+(?:[.,]\d+)?) *\t *(\d+(?:[.,]\d+)?) *(?:\t(.*))?$", re.MULTILINE)
SUBTITLE_TIMES = re.compile(r"^ *[\d:.,]+ *--> *[\d:.,]+ *$", re.MULTILINE)
TIME = r"(\d+(?::\d\d){0,2}(?:[.,]\d+)?) ?s?"
# Such as "[00:02.000 --> 00:03.900] text" or "[2.00s -> 3.90s] text".
STAMPED_LINE = re.compile(rf"^ *(?:[\[(]|(?=.*->)) *{TIME} *(?:-+>|[-–]|to) *{TIME} *(?:[\])]:?| )(.*)$", re.MULTILINE)


def holds_times(text: str) -> bool:
    """True if a .txt file is timed text, and so is not a plain transcript."""
    start = text[:CHARACTERS_SEARCHED].replace("\N{NO-BREAK SPACE}", " ")
    if AUDACITY_LABEL.search(text, endpos=CHARACTERS_SEARCHED) or SUBTITLE_TIMES.search(start):
        return True
    # A caption may start with "(1990-1995)", but a recogniser's times have a colon or a fraction.
    return any(not line[2].isdecimal() for line in STAMPED_LINE.finditer(start))


def _read_timed_lines(path: str, text: str, reading: Reading) -> list[Cue]:
    is_audacity = AUDACITY_LABEL.search(text, endpos=CHARACTERS_SEARCHED)
    if not is_audacity and SUBTITLE_TIMES.search(text):
        return _read_subtitles(path, text, reading)
    cues: list[Cue] = []
    for number, line in enumerate(text.split("\n"), 1):
        if match := AUDACITY_LABEL.match(line) if is_audacity else STAMPED_LINE.match(clean(line)):
            cues.append(Cue(parse_number("start", match[1]), parse_number("end", match[2]), match[3] or ""))
        elif is_audacity:
            if line.strip() and not line.startswith("\\"):  # A backslash starts a label's frequency range.
                reading.drop(path, "bad row", f"line {number} is not a start, an end and a text between tabs")
        elif "->" in line:
            reading.drop(path, "bad row", f"line {number} does not start with times such as [00:02.000 --> 00:03.900]")
        elif cues:  # A long line was wrapped. Anything above the first cue is the recogniser's log.
            cues[-1] = cues[-1]._replace(text=f"{cues[-1].text}\n{line}")
    return cues


# A recogniser's JSON

SEGMENT_KEYS = ("segments", "chunks", "transcription")  # Whisper's, transformers' and whisper.cpp's.
MAX_WORD_SECONDS = 0.6  # Segments that are usually shorter than this are single words.


def segments_in(document: Any) -> list[Cue]:
    """The segments of a recogniser's JSON. Other JSON has none. A segment without usable times ends at -1."""
    candidates = [document.get(name) for name in SEGMENT_KEYS] if isinstance(document, dict) else [document]
    segments = next((value for value in candidates if isinstance(value, list)), [])
    cues = [_cue_of(segment) for segment in segments if isinstance(segment, dict) and "text" in segment]
    return cues if any(cue.end > 0 for cue in cues) else []


def are_words(cues: list[Cue]) -> bool:
    return statistics.median(cue.end - cue.start for cue in cues) < MAX_WORD_SECONDS


def _cue_of(segment: dict[str, Any]) -> Cue:
    match segment:
        case {"start": start, "end": end} | {"timestamp": [start, end]} | {"timestamps": {"from": start, "to": end}}:
            with suppress(BadField):
                times = parse_number("start", str(start)), parse_number("end", str(end))
                return Cue(*times, clean(segment["text"]), clean(segment.get("speaker")))
    return Cue(0, -1, clean(segment["text"]))


def _usable_segments(path: str, segments: list[Cue], reading: Reading) -> list[Cue]:
    for cue in segments:
        if cue.end < 0:
            reading.drop(path, "bad row", f"the segment {cue.text!r} lacks a start or an end")
    cues = [cue for cue in segments if cue.end >= 0]
    return _as_phrases(cues) if are_words(cues) else cues


# Praat's TextGrids, as people and forced aligners write them

# A tier's name may start with its speaker's, as in "Ana - words". A tier of any other name is named after a speaker.
TIER_NAME = re.compile(r"(?:(.*?)(?: - |[-_@ ]))??([a-z]+?)s?", re.IGNORECASE)
SENTENCES = ("sentence", "utterance", "phrase", "transcript", "transcription", "text", "ortho", "orthography", "ipu")
NOT_SPEECH = ("phone", "phoneme", "segment", "syllable", "tone", "note", "comment", "translation", "gloss", "silence")
TIER_KINDS = dict.fromkeys(SENTENCES, "sentences") | {"word": "words", "token": "words"} | dict.fromkeys(NOT_SPEECH, "")
SILENCES = {"", "sil", "sp", "#", "<eps>", "<sil>", "<p:>"}
UNKNOWN_WORDS = {"<unk>", "spn"}


def _read_textgrid(path: str, text: str, reading: Reading) -> list[Cue]:
    from praatio.utilities.errors import PraatioException
    from praatio.utilities.textgrid_io import parseTextgridStr

    tiers_by_kind: dict[str, dict[str, list[Cue]]] = defaultdict(dict)
    try:
        for tier in parseTextgridStr(text)["tiers"]:
            match = TIER_NAME.fullmatch(tier["name"].strip())
            kind = TIER_KINDS.get(match[2].lower(), "speaker") if match else "speaker"
            speaker = (match[1] or "") if match and kind != "speaker" else tier["name"]
            intervals = tier["entries"] if tier["class"] == "IntervalTier" else []
            cues = [Cue(float(start), float(end), label, speaker) for start, end, label in intervals]
            if cues := [cue for cue in cues if cue.text not in SILENCES]:
                tiers_by_kind[kind][tier["name"]] = cues
    except (PraatioException, ValueError, LookupError, AttributeError, TypeError) as error:
        raise BadText(path, f"it is not a whole TextGrid ({first_line(error)}). Save it again as text") from error
    kind = next(filter(tiers_by_kind.get, ("sentences", "speaker", "words")), "")
    if not kind:
        raise BadText(path, "it has no tier of sentences or words with any text")
    tiers = tiers_by_kind[kind]
    reading.note(f"TextGrids are read from tiers such as {listing(tiers)}", topic="tiers")

    is_lone_tier = kind == "speaker" and len(tiers) == 1  # Its name need not be a speaker's.
    usable = []
    for cues in tiers.values():
        for cue in _as_phrases(cues) if kind == "words" else cues:
            if UNKNOWN_WORDS.isdisjoint(cue.text.split()):
                usable.append(cue._replace(speaker="") if is_lone_tier else cue)
            else:
                reading.drop(path, "bad row", f"the aligner did not know a word of the phrase at {cue.start:g} s")
    return usable
