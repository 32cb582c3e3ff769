"""Numbers with a unit. The names and their plural forms are CLDR's."""

import re
from decimal import Decimal
from functools import cache

from babel.units import format_unit

from audiotrain.text.abbreviations import full_stop
from audiotrain.text.language import Language, any_of
from audiotrain.text.numbers import (
    FRACTION,
    number_pattern,
    say_fraction,
    say_number,
    value_of,
)

# CLDR's units, with the symbols that are written in any language. Each locale's own symbols are added to these.
UNITS = {
    "concentr-percent": "% ٪",
    "concentr-permille": "‰",
    "angle-degree": "°",
    "temperature-celsius": "°C ℃ ºC",
    "temperature-fahrenheit": "°F ℉ ºF",
    "length-kilometer": "km",
    "length-meter": "m",
    "length-centimeter": "cm",
    "length-millimeter": "mm",
    "length-micrometer": "µm μm",
    "length-nanometer": "nm",
    "length-mile": "mi",
    "length-yard": "yd yds",
    "length-foot": "ft",
    "length-inch": "in",
    "area-square-kilometer": "km² km2",
    "area-square-meter": "m² m2",
    "area-square-centimeter": "cm² cm2",
    "area-square-foot": "ft²",
    "area-hectare": "ha",
    "volume-cubic-meter": "m³ m3",
    "volume-cubic-centimeter": "cm³ cm3",
    "volume-liter": "l L",
    "volume-deciliter": "dl",
    "volume-centiliter": "cl",
    "volume-milliliter": "ml mL",
    "volume-gallon": "gal",
    "volume-fluid-ounce": "",
    "volume-tablespoon": "tbsp",
    "volume-teaspoon": "tsp",
    "mass-kilogram": "kg Kg KG",
    "mass-gram": "g",
    "mass-milligram": "mg",
    "mass-microgram": "µg μg mcg",
    "mass-pound": "lb lbs",
    "mass-ounce": "oz",
    "duration-hour": "h hr hrs",
    "duration-minute": "min mins",
    "duration-second": "s sec secs",
    "duration-millisecond": "ms",
    "duration-microsecond": "µs μs",
    "duration-nanosecond": "ns",
    "speed-kilometer-per-hour": "km/h kph kmh",
    "speed-meter-per-second": "m/s",
    "speed-mile-per-hour": "mph",
    "acceleration-meter-per-square-second": "m/s²",
    "consumption-mile-per-gallon": "mpg",
    "energy-kilowatt-hour": "kWh kwh KWh",
    "energy-kilocalorie": "kcal",
    "energy-kilojoule": "kJ",
    "power-watt": "W",
    "power-kilowatt": "kW",
    "power-megawatt": "MW",
    "power-gigawatt": "GW",
    "power-horsepower": "hp",
    "electric-volt": "V",
    "electric-ampere": "A",
    "electric-milliampere": "mA",
    "electric-ohm": "Ω",
    "frequency-hertz": "Hz",
    "frequency-kilohertz": "kHz",
    "frequency-megahertz": "MHz",
    "frequency-gigahertz": "GHz",
    "pressure-hectopascal": "hPa",
    "pressure-kilopascal": "kPa",
    "pressure-millimeter-ofhg": "mmHg",
    "pressure-pound-force-per-square-inch": "psi",
    "digital-kilobyte": "kB KB",
    "digital-megabyte": "MB",
    "digital-gigabyte": "GB",
    "digital-terabyte": "TB",
    "digital-megabit": "Mb Mbit",
    "digital-gigabit": "Gb Gbit",
    "graphics-pixel": "px",
}
# These are written with a full stop, which is then no end of a sentence.
DOTTED_UNITS = "mi yd yds ft in gal tbsp tsp lb lbs oz hr hrs min mins sec secs мин сек".split()  # noqa: SIM905
LIKE_WORDS = ["in", "A"]  # In every language, these need more than a number before them to be units.
NO_LETTER = r"(?![0-9A-Za-zÀ-ӿ]|'[a-zà-ÿ]{3})"  # Chinese and its like go on without a space.


def with_unit(written: str, unit: str, language: Language, singular: bool = False) -> str:
    """A number or fraction in digits, said with one of CLDR's units."""
    words = say_fraction(written, language) if "/" in written else None
    if words:
        count = Decimal(2 if " " in written else 1)  # One half mile, but two and a half miles.
        return _unit_template(unit, count, language).format(words)
    count = Decimal(1) if singular else value_of(written, language)
    template = _unit_template(unit, count, language)
    return template.format(say_number(written, language, noun=template))


def expand_units(text: str, language: Language) -> str:
    units = _units_by_symbol(language)
    like_words = LIKE_WORDS + language.wording.words_like_units

    def say(match: re.Match[str]) -> str | None:
        amount, symbol, stop = match["amount"], match["symbol"], match["stop"]
        if symbol in like_words and not _is_clearly_a_unit(match):
            return None
        if "/" in amount and not say_fraction(amount, language):
            return None
        if stop and (symbol in DOTTED_UNITS or f"{symbol}." in units):
            stop = full_stop(match)
        return with_unit(amount, units[symbol], language, describes_a_noun(match, language)) + stop

    def say_percent_first(match: re.Match[str]) -> str:
        return with_unit(match[1], "concentr-percent", language)

    number = number_pattern(language)
    symbols = any_of([symbol for symbol in units if not symbol.endswith(".")])
    text = re.sub(r"(?<=\d) ?° (?=[CF]\b)", "°", text)
    text = expand_per(rf"(\d\s?{symbols})", text, language)
    gap = r"[\s-]?" if language.code == "en" else r"\s?"
    amount = rf"(?<![A-Za-z])(?P<amount>{FRACTION}|{number})"
    pattern = rf"{amount}(?P<gap>{gap})(?P<symbol>{symbols}){NO_LETTER}(?P<stop>\.?)"
    text = language.substitute(pattern, say, text)
    return language.substitute(rf"%({number})", say_percent_first, text)


def describes_a_noun(match: re.Match[str], language: Language) -> bool:
    """Whether English puts a quantity in the singular: "a 5 kg bag", "the 10-km run", "a $4M deal"."""
    if language.code != "en" or not re.match(" [a-z]", match.string[match.end() :]):
        return False
    follows_article = re.search(r"\b[Aa]n? $", match.string[: match.start()][-4:])
    return bool(follows_article) or match.groupdict().get("gap") == "-"


def _is_clearly_a_unit(match: re.Match[str]) -> bool:
    """For a symbol that is also a word or a label: "5 in a row", "seat 12A", Czech's "2016 s bratrem"."""
    after = match.string[match.end() :]
    if match["symbol"] == "in":
        return not match["gap"] or bool(match["stop"] and re.match(" [a-z]", after))
    ends_a_clause = bool(match["stop"]) or not re.match(r"\s*\w", after)
    return bool(match["gap"]) and ends_a_clause


def expand_per(quantity: str, text: str, language: Language) -> str:
    """The slash of "$5/month", but not that of a unit such as km/h. `quantity` is a pattern in one group."""
    if not language.wording.per:
        return text

    def say(match: re.Match[str]) -> str:
        if match[0].lstrip("0123456789 \xa0\u202f") in _units_by_symbol(language):
            return match[0]
        unit = _units_by_symbol(language).get(match[2])
        noun = _unit_template(unit, Decimal(1), language).format("").strip() if unit else match[2]
        return f"{match[1]} {language.wording.per} {noun}"

    return re.sub(rf"{quantity}/([^\W\d]+)", say, text)


def _unit_template(unit: str, count: Decimal, language: Language, length: str = "long") -> str:
    """Such as "{} kilometers", in the form for that count."""
    if length == "long" and unit in language.wording.units:
        return language.wording.units[unit]
    phrase = format_unit(count, unit, length, format="0", locale=language.locale)  # type: ignore[arg-type]
    if language.code == "ja":  # CLDR puts spaces round the digits, where words have none.
        phrase = phrase.replace(" ", "")
    return re.sub(r"\d+", "{}", phrase, count=1)


@cache
def _units_by_symbol(language: Language) -> dict[str, str]:
    units = {}
    for unit in UNITS:
        symbol = _unit_template(unit, Decimal(5), language, "short").format("").strip()
        units[symbol] = unit
        units[symbol.removesuffix(".")] = unit
    for unit, symbols in UNITS.items():
        units |= dict.fromkeys(symbols.split(), unit)
    return {symbol: unit for symbol, unit in units.items() if symbol.strip("′″'\"")}
