"""A stretch of a recording with its text, and that text without what nobody said."""

import html
import re
from typing import NamedTuple

from audiotrain.corpus.fields import clean

VOICE = re.compile(r"<v(?:\.[\w.-]+)? +([^>]+)>")
MARKUP = re.compile(r"<rt>.*?</rt>|</?[A-Za-z][^<>]*>|\{\\[^{}]*\}|\{/?[biu]\}|[\u200e\u200f\u202a-\u202e]")
SOUND = re.compile(r"\[[^\]]*\]|\([^)]*\)|（[^）]*）|\*[^*]*\*|[♪♫].*[♪♫]|[♪♫]", re.DOTALL)
TURN = re.compile(r"^\s*(?:[-–—](?!\d)|>>+)\s*", re.MULTILINE)
NAME_BEFORE = re.compile(r"\s*(?:\[([^\]]{1,30})\]|([A-Z][A-Z\d_ .'-]{1,24})):\s")  # ANNA: or [SPEAKER_00]:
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
PAUSE_SECONDS = 0.3
LONGEST_SECONDS = 15.0


class Cue(NamedTuple):
    start: float
    end: float
    text: str
    speaker: str = ""


def without_markup(cue: Cue, is_speech: bool) -> Cue:
    """A speaker who is named in the text becomes the cue's. For speech, captions of sounds go too."""
    voices = set(VOICE.findall(cue.text))
    speaker = voices.pop() if len(voices) == 1 else cue.speaker
    text = TURN.sub("", html.unescape(MARKUP.sub("", cue.text)))
    if is_speech:
        name = NAME_BEFORE.match(text)
        if name and not text[name.end() :].isupper():  # Some subtitles are in capitals throughout.
            speaker = speaker or name[1] or name[2]
            text = text[name.end() :]
        text = SOUND.sub(" ", text)
    text = clean(text) if any(map(str.isalnum, text)) else ""
    return cue._replace(text=text, speaker=clean(html.unescape(speaker)))


def as_phrases(words: list[Cue]) -> list[Cue]:
    """Single words, joined up to each pause or change of speaker."""
    phrases: list[Cue] = []
    for word in words:
        last = phrases[-1] if phrases else None
        if (
            last
            and last.speaker == word.speaker
            and word.start - last.end < PAUSE_SECONDS
            and word.end - last.start <= LONGEST_SECONDS
        ):
            phrases[-1] = last._replace(end=word.end, text=f"{last.text} {word.text}")
        else:
            phrases.append(word)
    return phrases


def without_annotations(transcript: str) -> tuple[str, list[str]]:
    """A transcript without its tags for noises, times and speakers, and the speakers that it named.

    Other words in brackets stay, since a book's readers say them.
    """
    if not ANNOTATION.search(transcript):
        return transcript, []
    speakers = dict.fromkeys(match[1] or match[2] for match in SPEAKER_LABEL.finditer(transcript))
    spoken = " ".join(ANNOTATION.sub(" ", transcript).split())
    spoken = STRANDED_PUNCTUATION.sub("", spoken)
    return spoken if any(map(str.isalnum, spoken)) else "", list(speakers)
