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
