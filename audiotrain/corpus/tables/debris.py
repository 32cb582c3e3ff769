"""Undoing what spreadsheets and scripts do to a cell."""

import ast
import re
from collections import defaultdict
from collections.abc import Sequence

from audiotrain.corpus.fields import clean

# Excel keeps an id from becoming a number or a formula with ="007", or with an apostrophe before -x1.
GUARDED = re.compile(r'="(.*)"|\'([-+=@].*|\d+)')
FORMULA_STARTS = ("-", "+", "=", "@")
GUARDS = tuple("'" + start for start in FORMULA_STARTS)
NEGATIVE_NUMBER = re.compile(r"-\d+([.,]\d+)?")
PYTHON_LIST = re.compile(r"""\[(?:(?:'[^'\\]*'|"[^"\\]*")(?:, ?)?)*\]""")
NUMBER_LIST = re.compile(r"\[[\d, ]*\]")
LIST_FIELDS = ("keywords", "genre", "moods", "instrument")
FIELD_OF_PREFIX = {"genre": "genre", "instrument": "instrument", "mood/theme": "moods", "mood": "moods"}
PREFIX_END = "---"


def unguarded(cell: str) -> str:
    match = GUARDED.fullmatch(cell)
    if not match:
        return cell
    return match[1] or match[2] or ""


def guarded(cell: str) -> str:
    """So that no spreadsheet runs it as a formula."""
    is_formula = cell.startswith(FORMULA_STARTS) and not NEGATIVE_NUMBER.fullmatch(cell)
    return "'" + cell if is_formula else cell


def are_lists_of_ids(cells: Sequence[str]) -> bool:
    """Such as [17, 103], which point into another table and describe nothing."""
    return any(char.isdigit() for cell in cells for char in cell) and all(
        map(NUMBER_LIST.fullmatch, filter(None, cells))
    )


def with_plain_lists(fields: dict[str, str]) -> dict[str, str]:
    """Tags that pandas wrote as ['rock', 'pop'] become "rock, pop", and MTG-Jamendo's genre---rock a genre."""
    for name in LIST_FIELDS:
        if PYTHON_LIST.fullmatch(fields.get(name, "")):
            fields[name] = clean(ast.literal_eval(fields[name]))
    if PREFIX_END not in fields.get("keywords", ""):
        return fields

    values = defaultdict(list)
    for tag in re.split("[,;]", fields.pop("keywords")):
        prefix, _, value = tag.strip().rpartition(PREFIX_END)
        values[FIELD_OF_PREFIX.get(prefix, "keywords")].append(value)
    return fields | {name: clean([fields.get(name), *tags]) for name, tags in values.items()}
