"""Abbreviations in words. Their full stop is kept only where it also ends the sentence."""

import re

from audiotrain.text.language import Language, any_of

# English only.
INITIALS = r"(?<![\w.])(?:[A-Za-z]\.){2,}(?!\w)"  # U.S.A.
NAME_INITIAL = r"(?<![\w.'])([A-HJ-Z])\.(?= [A-Z])"  # John F. Kennedy.
BEFORE_A_NAME = ("by", "with", "and", "to", "of", "from", "said", "met")
ALSO_WORDS = ("gen", "rev", "col", "sen", "gov", "prof", "vol")  # In lower case: "the next gen. Then".
# In lower case these would be read as words.
LIKE_WORDS = r"\b(?:US|USA|UK|EU|UN|UAE|AI|API|ID|IP|IQ|OS|CEO|CIA|FAQ|UFO|URL|USB|ATM|ETA|DIY|VIP)\b"
# After initials, any other capital is taken as more of the name: "the U.S. Army".
SENTENCE_OPENER = (
    r"""\s+["(]?(?:The|Then|There|These|This|That|They|It|Its|I|We|You|He|She|His|Her|My|Our|An?|And|But|So|Now"""
    r"|If|In|On|At|As|For|After|When|What|Where|Why|How|Who|However|Is|Are|Do|Please|Next)\b"
)
STREET_OR_TITLE = r"\b(St|Dr)\b(\.?)"
AFTER_A_NAME = r"(?:[\w,] [A-Z][a-z]+|\d(?:st|nd|rd|th)) $"
AS_STREET = {"St": "street", "Dr": "drive"}
AS_TITLE = {"St": "saint", "Dr": "doctor"}
BEFORE_ROMAN_CARDINAL = "War|Chapter|Part|Act|Scene|Book|Volume|Section|Phase|Type|Class|Level|Stage|Article|Bowl"
BEFORE_ROMAN_ORDINAL = (
    "Henry|Edward|George|Charles|James|William|Richard|Elizabeth|Louis|Philip|John|Paul|Leo|Pius|Benedict|Gregory"
    "|Alexander|Nicholas|Peter|Frederick|Napoleon|Wilhelm|Catherine|Ramses"
)
ROMAN = rf"\b({BEFORE_ROMAN_CARDINAL}|{BEFORE_ROMAN_ORDINAL}) (?=[IVX]+\b)(X{{0,3}})(IX|IV|V?I{{0,3}})\b"
ROMAN_UNITS = ["", "I", "II", "III", "IV", "V", "VI", "VII", "VIII", "IX"]


def full_stop(match: re.Match[str]) -> str:
    """For a match that took an abbreviation's full stop: "." if the text ends there or a capital follows, else ""."""
    following = re.match(r"""["')\]]*(?:\s*$|\s+["'(¿¡«]*(\S))""", match.string[match.end() :])
    if following is None:
        return ""
    first = following[1] or ""
    goes_on = first.islower() or first.isdigit() or (first.isascii() and first and not first.isalpha())
    return "" if goes_on else "."


def expand_abbreviations(text: str, language: Language) -> str:
    wording = language.wording
    readings = wording.leading | wording.closing

    def say(match: re.Match[str]) -> str:
        abbreviation = re.sub(r"\.\s", ".", language.lower(match[1]))
        if abbreviation not in readings:  # A letter that only Unicode's case folding takes for one of ours.
            return match[0]
        if match[1] in ALSO_WORDS and language.code == "en" and full_stop(match):
            return match[0]
        ends_the_text = not match.string[match.end() :].strip()
        if abbreviation in wording.closing or ends_the_text:
            return readings[abbreviation] + full_stop(match)
        return readings[abbreviation]

    if language.code == "en":
        text = re.sub(STREET_OR_TITLE, _say_street_or_title, text)
    abbreviations = any_of(readings).replace(r"\.", r"\.\s?")
    text = language.substitute(rf"(?i)(?<![\w.'])({abbreviations})\.(?!\.)", say, text)
    if language.code == "en":
        text = re.sub(r"(?i)\b(?:mrs?|dr|vs|etc)\b", lambda match: readings.get(match[0].lower(), match[0]), text)
        text = _expand_initials(text)
    return text


def expand_roman_numerals(text: str) -> str:
    """English's "World War II" as "2", and "Henry VIII" as "the 8th"."""

    def in_digits(match: re.Match[str]) -> str:
        word, tens, units = match.groups()
        number = 10 * len(tens) + ROMAN_UNITS.index(units)
        is_cardinal = re.fullmatch(BEFORE_ROMAN_CARDINAL, word)
        if len(tens + units) == 1 and word not in ("War", "Chapter", "Part", "Act"):
            return match[0]  # "John I know", "Type X".
        return f"{word} {number}" if is_cardinal else f"{word} the {number}th"

    return re.sub(ROMAN, in_digits, text)


def _say_street_or_title(match: re.Match[str]) -> str:
    after = match.string[match.end() :]
    follows_a_name = re.search(AFTER_A_NAME, match.string[: match.start()][-40:])
    name_follows = re.match(" [A-Z]", after) and not re.match(SENTENCE_OPENER, after)
    if name_follows or (match[1] == "Dr" and not follows_a_name):
        return AS_TITLE[match[1]] + (match[2] if not after.strip() else "")
    return AS_STREET[match[1]] + (match[2] and full_stop(match))


def _expand_initials(text: str) -> str:
    def say_initials(match: re.Match[str]) -> str:
        letters = " ".join(match[0].replace(".", ""))
        after = match.string[match.end() :]
        ends_sentence = not after.strip("\"') \n") or re.match(SENTENCE_OPENER, after)
        return f"{letters}." if ends_sentence else letters

    text = re.sub(INITIALS, say_initials, text)
    text = re.sub(NAME_INITIAL, lambda match: match[0] if _closes_sentence(match) else match[1], text)
    if text.isupper():
        return text
    return re.sub(LIKE_WORDS, lambda match: " ".join(match[0]), text)


def _closes_sentence(match: re.Match[str]) -> bool:
    """Whether a lone capital is no initial of a name: "plan B. Nobody", "gate C. Then"."""
    before = match.string[: match.start()][-40:].split()[-1:]
    after = match.string[match.end() :]
    if re.match(r" [A-Z]\.", after):
        return False
    is_label = bool(before) and re.fullmatch("[a-z]+", before[0]) and before[0] not in BEFORE_A_NAME
    return bool(is_label or re.match(SENTENCE_OPENER, after))
