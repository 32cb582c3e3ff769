"""Musical keys in captions, and words that only look like them: "A minor detail", "Am I dreaming"."""

import re
from collections.abc import Iterator

KEY = re.compile(
    r"\b(?P<note>[A-G])(?:(?P<sharp>#|♯|[ -]sharp)|(?P<flat>b|♭|[ -]flat))?"
    r"[ -]?(?:(?P<major>(?i:maj(?:or)?))|(?i:min(?:or)?)|m)\b"
)
# The keys that are also ordinary English: the article before an adjective, and the verb.
ALSO_WORDS = re.compile(r"a (sharp |flat )?m(aj|in)or|am", re.IGNORECASE)
LEADS_TO_A_KEY = re.compile(r"\b(in|key of|key is|key:?|from|to|and|or)\s+$", re.IGNORECASE)
FOLLOWS_A_KEY = re.compile(
    r"\s*([^\w\s'’-]|\d|$|- )"
    r"|\s+(at|with|and|or|to|on|for|in|key|scale|chords?|arpeggios?|pentatonic|blues|progression)\b",
    re.IGNORECASE,
)


def keys_in(caption: str) -> Iterator[re.Match[str]]:
    return (match for match in KEY.finditer(caption) if not is_ordinary_words(match))


def is_ordinary_words(match: re.Match[str]) -> bool:
    """Whether a match that looks like a key is a part of a sentence, by what stands around it."""
    if not ALSO_WORDS.fullmatch(match[0]):
        return False
    before, after = match.string[: match.start()], match.string[match.end() :]
    if match[0] == "Am" and re.search(r"\bI\s+$", before, re.IGNORECASE):
        return True
    # Within a sentence, the article and the verb have no capital.
    is_led_to = match[0].startswith("A") and LEADS_TO_A_KEY.search(before)
    return not (is_led_to or FOLLOWS_A_KEY.match(after))
