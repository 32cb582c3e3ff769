"""Spelling out quantities: units, money and magnitudes. The names and their plural forms come from CLDR."""

import re
from decimal import Decimal
from functools import cache

from babel.core import get_global
from babel.numbers import get_currency_name, get_currency_symbol, get_territory_currencies
from babel.units import format_unit

from audiotrain.text.language import Language, any_of, full_stop
from audiotrain.text.numbers import (
    FRACTION,
    MAX_DIGITS_IN_RULES,
    before_noun,
    number_pattern,
    say_fraction,
    say_number,
    value_of,
)

# CLDR's units and their international symbols. Each locale's own symbols are added to these.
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
# Units that are abbreviated with a full stop, which need not end the sentence.
DOTTED_UNITS = "mi yd yds ft in gal tbsp tsp lb lbs oz hr hrs min mins sec secs мин сек".split()  # noqa: SIM905
AMBIGUOUS_UNITS = ["in", "A"]  # Also words or labels, so a number before them is not enough evidence.
NO_LETTER = r"(?![0-9A-Za-zÀ-ӿ]|'[a-zà-ÿ]{3})"  # Text in unspaced scripts such as Chinese may follow directly.


def with_unit(written: str, unit: str, language: Language, singular: bool = False) -> str:
    """Spell out a number or fraction followed by one of CLDR's units."""
    words = say_fraction(written, language) if "/" in written else None
    if words:
        count = Decimal(2 if " " in written else 1)  # One half mile, but two and a half miles.
        return _unit_template(unit, count, language).format(words)
    count = Decimal(1) if singular else value_of(written, language)
    template = _unit_template(unit, count, language)
    return template.format(say_number(written, language, noun=template))


def expand_units(text: str, language: Language) -> str:
    units = _units_by_symbol(language)
    ambiguous = AMBIGUOUS_UNITS + language.wording.words_like_units

    def say(match: re.Match[str]) -> str | None:
        amount, symbol, stop = match["amount"], match["symbol"], match["stop"]
        if symbol in ambiguous and not _is_clearly_a_unit(match):
            return None
        if "/" in amount and not say_fraction(amount, language):
            return None
        if stop and (symbol in DOTTED_UNITS or f"{symbol}." in units):
            stop = full_stop(match)
        return with_unit(amount, units[symbol], language, _is_attributive(match, language)) + stop

    def say_percent_first(match: re.Match[str]) -> str:
        return with_unit(match[1], "concentr-percent", language)

    number = number_pattern(language)
    symbols = any_of([symbol for symbol in units if not symbol.endswith(".")])
    text = re.sub(r"(?<=\d) ?° (?=[CF]\b)", "°", text)
    text = _expand_per(rf"(\d\s?{symbols})", text, language)
    gap = r"[\s-]?" if language.code == "en" else r"\s?"
    amount = rf"(?<![A-Za-z])(?P<amount>{FRACTION}|{number})"
    pattern = rf"{amount}(?P<gap>{gap})(?P<symbol>{symbols}){NO_LETTER}(?P<stop>\.?)"
    text = language.substitute(pattern, say, text)
    return language.substitute(rf"%({number})", say_percent_first, text)


def _is_attributive(match: re.Match[str], language: Language) -> bool:
    """Whether an English quantity modifies a noun and so is singular: "a 5 kg bag", "a $4M deal"."""
    if language.code != "en" or not re.match(" [a-z]", match.string[match.end() :]):
        return False
    follows_article = re.search(r"\b[Aa]n? $", match.string[: match.start()][-4:])
    return bool(follows_article) or match.groupdict().get("gap") == "-"


def _is_clearly_a_unit(match: re.Match[str]) -> bool:
    """Whether an ambiguous symbol is a unit here. It is not in "5 in a row", "seat 12A" or "2016 s bratrem"."""
    after = match.string[match.end() :]
    if match["symbol"] == "in":
        return not match["gap"] or bool(match["stop"] and re.match(" [a-z]", after))
    ends_a_clause = bool(match["stop"]) or not re.match(r"\s*\w", after)
    return bool(match["gap"]) and ends_a_clause


def _expand_per(quantity: str, text: str, language: Language) -> str:
    """Spell out the slash in "$5/month", but not in a unit such as km/h. `quantity` is a regex in one group."""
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
    """A format string such as "{} kilometers", in the plural form for `count`."""
    if length == "long" and unit in language.wording.units:
        return language.wording.units[unit]
    phrase = format_unit(count, unit, length, format="0", locale=language.locale)  # type: ignore[arg-type]
    if language.code == "ja":  # CLDR has spaces around the digits, but Japanese words take none.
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


CURRENCY_SIGNS = {
    "$": "USD",
    "US$": "USD",
    "A$": "AUD",
    "C$": "CAD",
    "R$": "BRL",
    "€": "EUR",
    "£": "GBP",
    "¥": "JPY",
    "₹": "INR",
    "₽": "RUB",
    "₩": "KRW",
    "₺": "TRY",
    "TL": "TRY",
    "₴": "UAH",
    "₪": "ILS",
    "₫": "VND",
    "฿": "THB",
    "₦": "NGN",
    "₱": "PHP",
    "Kč": "CZK",
    "zł": "PLN",
}
# Not all ISO 4217 codes, since ALL, TOP and CUP are words.
CURRENCY_CODES = "USD EUR GBP JPY CNY CHF CAD AUD NZD INR RUB BRL MXN KRW CZK PLN HUF SEK NOK DKK".split()  # noqa: SIM905
# Powers of ten. A lone letter could name a room or a unit, so most count only next to a currency.
MAGNITUDES = {"k": 3, "M": 6, "bn": 9}
MAGNITUDES_OF_MONEY = {"K": 3, "m": 6, "mn": 6, "MM": 6, "B": 9, "b": 9, "T": 12, "tn": 12}


def expand_money(text: str, language: Language) -> str:
    """Spell out sums with the currency before or after the amount: "$4M", "3,50 €", "2 Mio. EUR"."""
    currencies = _currencies_by_sign(language)
    magnitudes = MAGNITUDES | MAGNITUDES_OF_MONEY | _local_magnitudes(language)

    def say(match: re.Match[str]) -> str:
        currency = currencies[match["sign"]]
        if match["magnitude"]:
            words = _say_large_sum(match["number"], magnitudes[match["magnitude"]], currency, language)
        else:
            words = _say_sum(match["number"], currency, language)
        return words.removesuffix("s") if _is_attributive(match, language) else words

    def say_cents(match: re.Match[str]) -> str | None:
        forms = language.wording.subunits.get("other")
        if not forms:
            return None
        return f"{match[1]} {language.form(forms, int(match[1]))}"

    number = number_pattern(language)
    signs = any_of(currencies)
    amount = rf"(?P<number>{number})(?:[.,][-–]+)?(?:\s?(?P<magnitude>{any_of(magnitudes)}){NO_LETTER})?"
    if language.wording.to:  # "$5 to 10" is read with the currency once, at the end.
        to = re.escape(language.wording.to)
        text = re.sub(rf"({signs})({number} {to} )(?=\d)", r"\2\1", text)
    text = _expand_per(rf"({signs}{number}|\d\s?{signs})", text, language)
    # In "5 € 20" the sign belongs to the number before it.
    text = language.substitute(rf"(?<![0-9A-Za-z])(?P<sign>{signs}){amount}", say, text)
    text = language.substitute(rf"{amount}\s?(?P<sign>{signs}){NO_LETTER}", say, text)
    text = language.substitute(rf"(?<![A-Za-z])(?P<sign>{signs})\s?{amount}", say, text)
    return language.substitute(r"(?<![\d.,])(\d{1,2})¢", say_cents, text)


def expand_magnitudes(text: str, language: Language) -> str:
    """Spell out "10k" and "2,5 Mio."."""
    local = {symbol: power for symbol, power in _local_magnitudes(language).items() if len(symbol) > 2}

    def say(match: re.Match[str]) -> str:
        return _say_magnitude(match[1], (MAGNITUDES | local)[match[2].strip()], language)

    pattern = rf"(?<![A-Za-z])({number_pattern(language)})({any_of(MAGNITUDES)}|\s?{any_of(local)}){NO_LETTER}"
    return language.substitute(pattern, say, text)


@cache
def _currencies_by_sign(language: Language) -> dict[str, str]:
    """Map signs and codes to ISO codes. A shared sign such as $ or kr means the locale's own currency."""
    currencies = CURRENCY_SIGNS | {code: code for code in CURRENCY_CODES}
    likely = get_global("likely_subtags").get(language.code, "")
    territory = language.locale.territory or likely.rpartition("_")[2]
    for code in get_territory_currencies(territory):
        currencies[get_currency_symbol(code, language.locale).removesuffix(".")] = code
    return currencies


@cache
def _local_magnitudes(language: Language) -> dict[str, int]:
    """The locale's words and abbreviations for a thousand, a million and so on, with their powers of ten."""
    magnitudes = {}
    for length in ("short", "long"):
        for category in ("one", "few", "many", "other"):
            for power in range(3, 13):
                magnitudes[_magnitude_word(power, length, category, language)] = power
    return {word: power for word, power in magnitudes.items() if word}


def _magnitude_word(power: int, length: str, category: str, language: Language) -> str:
    """The word for a power of ten, or "" if the language has no single word for that power."""
    formats = language.locale.compact_decimal_formats.get(length, {})
    pattern = formats.get(category, {}).get(str(10**power))
    if pattern is None or pattern.pattern.count("0") != 1:
        return ""
    return pattern.pattern.replace("0", "").replace("'", "").strip()


def _say_magnitude(written: str, power: int, language: Language, noun: str = "") -> str:
    value = value_of(written, language)
    word = _magnitude_word(power, "long", language.locale.plural_form(value), language)
    word = word or _magnitude_word(power, "long", "other", language)
    total = int(value.scaleb(power))
    if word and (value % 1 or total >= 10**MAX_DIGITS_IN_RULES):
        return say_number(written, language) + language.space + word
    return before_noun(total, noun, language)


def _currency_name(currency: str, count: Decimal | int, language: Language) -> str:
    forms = language.wording.currencies.get(currency)
    if forms:
        return language.form(forms, count)
    return get_currency_name(currency, count, language.locale)


def _say_large_sum(written: str, power: int, currency: str, language: Language) -> str:
    name = _currency_name(currency, 10**power, language)
    words = [_say_magnitude(written, power, language), name]
    if power >= 6 and language.wording.of:
        words.insert(1, language.wording.of)
    phrase = language.space.join(words)
    return phrase.replace(" de euro", " d'euro") if language.code == "fr" else phrase


def _say_sum(written: str, currency: str, language: Language) -> str:
    value = value_of(written, language)
    whole, _, decimals = f"{value:f}".partition(".")
    if len(decimals) != 2 or not language.space:
        name = _currency_name(currency, value, language)
        return say_number(written, language, noun=name) + language.space + name

    name = _currency_name(currency, int(whole), language)
    units = f"{say_number(whole, language, noun=name)} {name}"
    cents = int(decimals)
    if not cents:
        return units
    subunits = language.wording.subunits
    forms = subunits.get(currency) or subunits.get("other")
    if not forms:
        return f"{units} {say_number(str(cents), language)}"
    small_change = f"{say_number(str(cents), language)} {language.form(forms, cents)}"
    return f"{units} {small_change}" if int(whole) else small_change
