"""Finding a cell's category, or its words, in a vocabulary.

A string is trimmed or split, and then looked up in a table of spellings. An exported file does just
that with the same table, so nothing else may be done to a string here.
"""

import re
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from decimal import Decimal
from itertools import product
from typing import Any
from unicodedata import is_normalized, normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oarlock.base.names import TO_FULL_WIDTH
from oarlock.proto.model_config_pb2 import ColumnsConfig

# pandas makes these NaN, where a file's reader keeps them. Both must give the same category.
EMPTY_SPELLINGS = (
    *("", "NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NaN", "nan", "-NaN", "-nan", "NaT"),
    *("NULL", "null", "None"),
)
# Unicode's white space, and what else a CSV file's reader takes from the ends of a cell.
PADDING = "\0\ufeff" + "".join(filter(str.isspace, map(chr, range(0x3001))))
# Scripts with no spaces between words count by the character. Both are classes of RE2's.
SPACELESS, BETWEEN_WORDS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}", r"\pP\pS\pZ\pC"
EXACT_IN_FLOAT = 2**53
_NUMERAL = re.compile(r"[+-]?[0-9]{1,30}(\.[0-9]{0,30})?")


def text_of(cell: Any) -> str:
    """A cell as a vocabulary has it. An empty one is ""."""
    cell = cell.item() if isinstance(cell, np.number | np.bool_ | np.ndarray) else cell
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, float):
        return "" if cell != cell else str(int(cell)) if cell.is_integer() else repr(cell)
    is_empty = cell is None or type(cell).__name__ in ("NAType", "NaTType")
    if isinstance(cell, datetime) and not is_empty:
        moment = cell.astimezone(UTC).replace(tzinfo=None) if cell.tzinfo else cell
        return str(moment).removesuffix(" 00:00:00")
    text = "" if is_empty else str(cell).strip(PADDING)
    # Text in neither normal form stays as it is, or its own spelling would not be listed.
    return normalize("NFC", text) if is_normalized("NFD", text) else text


def meaning_of(text: str) -> object:
    """Equal for what a frame does not tell apart: 7 and 007, or true and TRUE."""
    if _NUMERAL.fullmatch(text):
        return Decimal(text)
    return text.lower() if text.lower() in ("true", "false") else text


def category_ids(conf: ColumnsConfig) -> dict[str, int]:
    """The id for each spelling of a category. A label in another letter case may be a new class."""
    vocabulary = [each.strip(PADDING) for each in conf.vocabulary]
    ids: dict[str, int] = {}
    alike = Counter(map(str.casefold, vocabulary))
    for at, entry in enumerate(vocabulary):
        spellings = [entry] if entry else list(EMPTY_SPELLINGS)
        if conf.kind == "category" and alike[entry.casefold()] == 1:
            cases = entry.lower(), entry.upper(), entry.capitalize(), entry.title()
            curly = entry.replace("'", "\u2019").replace(" - ", " \u2013 ")
            typed = *cases, curly, entry.replace(" ", "\u00a0"), entry.translate(TO_FULL_WIDTH)
            spellings += [each for each in typed if each not in EMPTY_SPELLINGS]
        meaning = meaning_of(entry)
        if isinstance(meaning, Decimal) and abs(meaning) <= EXACT_IN_FLOAT:
            spellings += [text_of(each) for each in float_forms(float(meaning))]
            spellings.append(repr(float(meaning)))
        elif meaning in ("true", "false"):
            spellings += map("".join, product(*zip(entry.lower(), entry.upper(), strict=True)))
            if conf.value_type == "bool":
                spellings += ["1", "1.0"] if meaning == "true" else ["0", "0.0"]
        ids |= {form: at for each in spellings for form in _unicode_forms(each) if form not in ids}
    return ids | {entry: at for at, entry in enumerate(vocabulary)}


def float_forms(number: float) -> list[float]:
    """A fraction that has been through float32 has more digits in Python, and fewer in a file."""
    if number.is_integer():
        return [number]
    return [number, float(single := np.float32(number)), float(str(single))]


def word_ids(vocabulary: Sequence[str]) -> dict[str, int]:
    """The id of each word as it is listed, in lower case, capitalized, and in capitals."""
    cases = (str.upper, str.capitalize, str.lower, str)
    spellings = ((case(word), at) for case in cases for at, word in enumerate(vocabulary))
    return {form: at for word, at in spellings for form in _unicode_forms(word)}


def _unicode_forms(text: str) -> list[str]:
    """macOS writes an accent apart from its letter."""
    return [text, normalize("NFC", text), normalize("NFD", text)]


def words_of(texts: pa.Array) -> pa.Array:
    """For each text, the list of its words, perhaps with "" among them."""
    spaced = pc.replace_substring_regex(texts.fill_null(""), f"([{SPACELESS}])", r" \1 ")
    return pc.split_pattern_regex(spaced, f"[{BETWEEN_WORDS}]+")
