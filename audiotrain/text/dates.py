"""Spelling out dates, years, decades and times of day."""

import datetime
import re
from functools import cache

from babel.dates import format_date, get_month_names

from audiotrain.text.language import Language, any_of, full_stop
from audiotrain.text.numbers import before_noun, digit_by_digit, in_words
from audiotrain.text.quantities import with_unit

YEAR_FIRST = r"(?<![\d./-])(\d{4})([-/.])(\d\d?)\2(\d\d?)(?![\d]|[-/.]\d)"
YEAR_LAST = r"(?<![\d./-])(\d\d?)([-/]|\. ?)(\d\d?)\2(\d{4}|\d\d)(?![\d]|[-/.]\d)"
DAY = r"(?<![\d.,:])(0?[1-9]|[12]\d|3[01])"
DAY_AND_MONTH = rf"{DAY}\.(?: |(?=\d\d))(0?[1-9]|1[0-2])\.(?! ?\d)"  # "3.5." could be a version.
YEAR = r"(?<![\d.,])(1[1-9]\d\d|20\d\d)(?!\d|[.,]\d)"
CLOCK = r"(?<![\d:.,])(?P<hour>[01]?\d|2[0-4])"
MINUTES = r"(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d))?(?!\d|:\d)"

# English only.
DECADE = r"(?<![\w.,])'?([12]\d\d0|[1-9]0)'?[sS]\b"
HALF_OF_DAY = r" ?(?P<half>[AaPp])(?:\. ?[Mm]\b\.?|[Mm]\b)"
BEFORE_A_YEAR = r"\b(?:in|since|until|till|by|from|of|the|year|before|after|during|his|her|its|their) $"
PLURAL_NOUN = r" (?:people|men|women|children|feet|(?!was|has|this|thus)[a-z]{2,}[^su\W]s)\b"
NAME_AFTER_A_TIME = r" (?:[A-Z][a-z]+day|[A-Z]{2,4}|Eastern|Central|Mountain|Pacific)\b"


def expand_numeric_dates(text: str, language: Language) -> str:
    """Rewrite "2026-03-05" and "5.3.2026" as the locale's long dates, which later rules spell out."""

    def written_out(year: int, month: int, day: int) -> str | None:
        try:
            date = datetime.date(year, month, day)
        except ValueError:
            return None
        return language.rewrite(format_date(date, "long", language.locale)).replace(".", "")

    def year_first(match: re.Match[str]) -> str | None:
        return written_out(int(match[1]), int(match[3]), int(match[4]))

    def year_last(match: re.Match[str]) -> str | None:
        first, mark, second, year = match.groups()
        if len(year) == 2:
            if mark != "/" and len(first + second) < 4:  # Could be a version or a score.
                return None
            year = str(datetime.datetime.strptime(year, "%y").year)
        day_first = written_out(int(year), int(second), int(first))
        month_first = written_out(int(year), int(first), int(second))
        if _month_comes_first(language) and "." not in mark:
            return month_first or day_first
        return day_first or month_first

    def without_year(match: re.Match[str]) -> str:
        month = get_month_names("wide", "format", language.locale)[int(match[2])]
        return f"{match[1]} {month}{full_stop(match)}"

    text = re.sub(r"(?<=\d{4}-\d\d-\d\d)T(?=\d\d:)", ", ", text)  # ISO 8601's separator before the time.
    text = language.substitute(YEAR_FIRST, year_first, text)
    text = language.substitute(YEAR_LAST, year_last, text)
    if language.wording.dotted_ordinals:
        text = language.substitute(DAY_AND_MONTH, without_year, text)
    return text


def expand_days(text: str, language: Language) -> str:
    """Spell out the day next to a month's name, in the grammatical form that the language uses for dates."""
    if language.code == "en":
        return _expand_english_days(text, language)
    wording = language.wording

    def say(match: re.Match[str]) -> str:
        article, day = match[1] or "", int(match[2])
        ruleset = wording.ordinal_after.get(article.strip().lower(), wording.day)
        if day == 1 and wording.first_day:
            return article + wording.first_day
        return article + in_words(day, language, ruleset)

    article = rf"(\b(?i:{any_of(wording.ordinal_after)}) )?"
    months = any_of(list(get_month_names("wide", "format", language.locale).values()))
    return language.substitute(rf"{article}{DAY}\.?(?=\s(?i:{months})\b)", say, text)


def expand_years(text: str, language: Language) -> str:
    wording = language.wording

    def say(match: re.Match[str]) -> str | None:
        if wording.year == "digits":
            return digit_by_digit(match[1], language)
        if language.code == "en" and _counts_something(match):
            return None
        return in_words(int(match[1]), language, wording.year)

    if wording.year_suffix:
        return language.substitute(rf"(?<![\d.,])([12]\d{{3}})(?={wording.year_suffix})", say, text)
    return language.substitute(YEAR, say, text)


def expand_decades(text: str, language: Language) -> str:
    """Spell out English "1980s" and "'60s", and German "1980er"."""

    def stem(match: re.Match[str]) -> str:
        return in_words(int(match[1]), language, language.wording.year)

    if language.code == "de":
        return language.substitute(r"(?<![\d.,])(\d?\d?\d0)(ern?)\b", lambda match: stem(match) + match[2], text)
    if language.code == "en":
        return language.substitute(DECADE, lambda match: re.sub("y$", "ie", stem(match)) + "s", text)
    return text


def expand_times(text: str, language: Language) -> str:
    """Spell out "14:30" and "14h30". "14.30" counts as a time only before a word such as "Uhr"."""
    if language.code == "en":
        with_half = rf"{CLOCK}(?:[:.]{MINUTES})?{HALF_OF_DAY}"
        text = language.substitute(with_half, lambda match: _say_english_time(match, language), text)
        return language.substitute(rf"{CLOCK}:{MINUTES}", lambda match: _say_english_time(match, language), text)

    suffix = rf"\s?(?:{language.wording.time_suffix or '(?!)'})(?!\w)"
    patterns = [rf"{CLOCK}:{MINUTES}(?:{suffix})?", rf"{CLOCK}\.{MINUTES}{suffix}", rf"{CLOCK} ?h ?{MINUTES}"]
    for pattern in patterns:
        text = language.substitute(pattern, lambda match: _say_time(match, language), text)
    return text


def _say_time(match: re.Match[str], language: Language) -> str:
    wording = language.wording
    hour = int(match["hour"])
    minute = int(match["minute"])
    template = wording.time if minute else wording.full_hour
    hours = with_unit(str(hour), "duration-hour", language)
    time = template.format(
        hour=before_noun(hour, "" if language.code == "de" else hours, language),
        minute=in_words(minute, language),
        hours=hours,
        minutes=with_unit(str(minute), "duration-minute", language),
    )
    return _with_seconds(time, match, language)


def _say_english_time(match: re.Match[str], language: Language) -> str:
    hour = int(match["hour"])
    minute = int(match["minute"] or 0)
    half = match.groupdict().get("half")
    words = [in_words(hour, language)]
    if 0 < minute < 10:
        words.append("oh")
    if minute:
        words.append(in_words(minute, language))
    elif not half and not re.match(" o'clock", match.string[match.end() :]):
        words.append("o'clock" if 1 <= hour <= 12 else "hundred")
    time = _with_seconds(" ".join(words), match, language)
    if not half:
        return time
    time += f" {half} m"
    if not match[0].endswith(".") or re.match(NAME_AFTER_A_TIME, match.string[match.end() :]):
        return time
    return time + full_stop(match)


def _with_seconds(time: str, match: re.Match[str], language: Language) -> str:
    second = int(match["second"] or 0)
    if not second:
        return time
    return language.wording.with_seconds.format(time=time, seconds=with_unit(str(second), "duration-second", language))


def _expand_english_days(text: str, language: Language) -> str:
    names = list(get_month_names("wide", locale="en").values())
    months = {name[:3]: name for name in names} | {name: name for name in names} | {"Sept": "September"}

    def month_of(match: re.Match[str]) -> str:
        return months[match["month"]]

    def day_of(match: re.Match[str]) -> str:
        return in_words(int(match["day"]), language, "spellout-ordinal")

    def say_day_first(match: re.Match[str]) -> str:
        stop = match["stop"]
        if stop and match["month"] not in names:
            stop = full_stop(match)
        return f"{match['the'] or 'the '}{day_of(match)} of {month_of(match)}{stop}"

    month = rf"\b(?P<month>{any_of(months)})\b"
    day = rf"(?P<day>{DAY})(?:st|nd|rd|th)?\b"
    abbreviated = any_of([name for name in months if name not in names])
    text = re.sub(rf"\b({abbreviated})\.?(?= \d)", lambda match: months[match[1]], text)
    text = re.sub(rf"{month} {day}(?![.,:]\d|%)", lambda match: f"{month_of(match)} {day_of(match)}", text)
    return re.sub(rf"(?P<the>\b[Tt]he )?{day} (?:of )?{month}(?P<stop>\.?)", say_day_first, text)


def _counts_something(match: re.Match[str]) -> bool:
    """Whether a number that could be a year is a count, as in "we sold 1234 tickets"."""
    if re.search(BEFORE_A_YEAR, match.string[: match.start()][-10:], re.IGNORECASE):
        return False
    return re.match(PLURAL_NOUN, match.string[match.end() :]) is not None


@cache
def _month_comes_first(language: Language) -> bool:
    pattern = language.locale.date_formats["short"].pattern
    return pattern.find("M") < pattern.find("d")
