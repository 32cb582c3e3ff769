"""Sums of money, and magnitudes such as the M of $4M. The names and their plural forms are CLDR's."""

import re
from decimal import Decimal
from functools import cache

from babel.core import get_global
from babel.numbers import get_currency_name, get_currency_symbol, get_territory_currencies

from audiotrain.text.language import Language, any_of
from audiotrain.text.numbers import (
    MAX_DIGITS_IN_RULES,
    counting,
    number_pattern,
    say_number,
    value_of,
)
from audiotrain.text.units import NO_LETTER, describes_a_noun, expand_per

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
# Not all of ISO's, since ALL, TOP and CUP are words.
CURRENCY_CODES = "USD EUR GBP JPY CNY CHF CAD AUD NZD INR RUB BRL MXN KRW CZK PLN HUF SEK NOK DKK".split()  # noqa: SIM905
# Powers of ten. A lone letter could be a room, a metre or a screen, so most count only beside a currency.
MAGNITUDES = {"k": 3, "M": 6, "bn": 9}
MAGNITUDES_OF_MONEY = {"K": 3, "m": 6, "mn": 6, "MM": 6, "B": 9, "b": 9, "T": 12, "tn": 12}


def expand_money(text: str, language: Language) -> str:
    """With the currency before or after the amount: "$4M", "3,50 €", "2 Mio. EUR"."""
    currencies = _currencies_by_sign(language)
    magnitudes = MAGNITUDES | MAGNITUDES_OF_MONEY | _local_magnitudes(language)

    def say(match: re.Match[str]) -> str:
        currency = currencies[match["sign"]]
        if match["magnitude"]:
            words = _say_large_sum(match["number"], magnitudes[match["magnitude"]], currency, language)
        else:
            words = _say_sum(match["number"], currency, language)
        return words.removesuffix("s") if describes_a_noun(match, language) else words

    def say_cents(match: re.Match[str]) -> str | None:
        forms = language.wording.subunits.get("other")
        if not forms:
            return None
        return f"{match[1]} {language.form(forms, int(match[1]))}"

    number = number_pattern(language)
    signs = any_of(currencies)
    amount = rf"(?P<number>{number})(?:[.,][-–]+)?(?:\s?(?P<magnitude>{any_of(magnitudes)}){NO_LETTER})?"
    if language.wording.to:  # "$5 to 10" has the currency once, at its end.
        to = re.escape(language.wording.to)
        text = re.sub(rf"({signs})({number} {to} )(?=\d)", r"\2\1", text)
    text = expand_per(rf"({signs}{number}|\d\s?{signs})", text, language)
    # In "5 € 20" the sign belongs to the number before it.
    text = language.substitute(rf"(?<![0-9A-Za-z])(?P<sign>{signs}){amount}", say, text)
    text = language.substitute(rf"{amount}\s?(?P<sign>{signs}){NO_LETTER}", say, text)
    text = language.substitute(rf"(?<![A-Za-z])(?P<sign>{signs})\s?{amount}", say, text)
    return language.substitute(r"(?<![\d.,])(\d{1,2})¢", say_cents, text)


def expand_magnitudes(text: str, language: Language) -> str:
    """Such as "10k" and "2,5 Mio."."""
    local = {symbol: power for symbol, power in _local_magnitudes(language).items() if len(symbol) > 2}

    def say(match: re.Match[str]) -> str:
        return _say_magnitude(match[1], (MAGNITUDES | local)[match[2].strip()], language)

    pattern = rf"(?<![A-Za-z])({number_pattern(language)})({any_of(MAGNITUDES)}|\s?{any_of(local)}){NO_LETTER}"
    return language.substitute(pattern, say, text)


@cache
def _currencies_by_sign(language: Language) -> dict[str, str]:
    """A sign that several currencies share, such as $ or kr, means that of the language's own country."""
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
    """Empty where the language has no one word for that power."""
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
    return counting(total, noun, language)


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
