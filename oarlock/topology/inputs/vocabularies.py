"""Finding a cell's category, or its words, in a vocabulary.

Every spelling that is found is listed, so that an exported file can look up the very same.
"""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oarlock.base.cells import BLANKS
from oarlock.proto.model_config_pb2 import ColumnsConfig

# pandas makes these NaN, where a file's reader keeps them. Both must give the same category.
EMPTY_SPELLINGS = (
    *("", "NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NaN", "nan", "-NaN", "-nan", "NaT"),
    *("NULL", "null", "None"),
)
# Scripts with no spaces between words count by the character. Both patterns are RE2's.
_SPACELESS, _BETWEEN = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}", r"\pP\pS\pZ\pC"
WORD = f"[^{_BETWEEN}{_SPACELESS}]+|[{_SPACELESS}]"
EXACT_IN_FLOAT = 2**53
_IN_FULL_WIDTH = {code: code + 0xFEE0 for code in range(0x21, 0x7F)}
_NUMERAL = re.compile(r"[+-]?[0-9]{1,30}(\.[0-9]{0,30})?")
_MOMENT = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}[ T][0-9]{2}:")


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
    return "" if is_empty else normalize("NFC", str(cell).strip())


def meaning_of(text: str) -> object:
    """Equal for what a frame does not tell apart: 7 and 007, true and TRUE, a time in two zones."""
    if _NUMERAL.fullmatch(text):
        return Decimal(text)
    if _MOMENT.match(text):
        with suppress(ValueError, OverflowError):
            return text_of(datetime.fromisoformat(text))
    return text.lower() if text.lower() in ("true", "false") else text


def category_ids(conf: ColumnsConfig) -> dict[str, int]:
    """The id for each spelling of a category. A label in another letter case may be a new class."""
    vocabulary = list(conf.vocabulary)
    ids: dict[str, int] = {}
    alike = Counter(map(str.casefold, vocabulary))
    for at, entry in enumerate(vocabulary):
        spellings = [f" {entry}", f"{entry} ", *(() if entry else EMPTY_SPELLINGS)]
        spellings += _unicode_forms(entry)
        if conf.kind == "category" and alike[entry.casefold()] == 1:
            cases = entry.lower(), entry.upper(), entry.capitalize(), entry.title()
            curly = entry.replace("'", "\u2019").replace(" - ", " \u2013 ")
            typed = *cases, curly, entry.replace(" ", "\u00a0"), entry.translate(_IN_FULL_WIDTH)
            spellings += [each for each in typed if each not in EMPTY_SPELLINGS]
        meaning = meaning_of(entry)
        if conf.value_type != "str" and isinstance(meaning, Decimal):
            groups, mark = ([""], ",") if conf.decimal_comma else (["", ","], ".")
            fixed = (f"{meaning:{group}.{digits}f}" for group in groups for digits in range(7))
            written = [it for it in fixed if Decimal(it.replace(",", "")) == meaning]
            spellings += [each.replace(".", mark) for each in (entry, *written)]
        elif conf.value_type != "str" and not entry:
            spellings += [case(each) for each in sorted(BLANKS) for case in (str, str.upper)]
        if isinstance(meaning, Decimal) and abs(meaning) <= EXACT_IN_FLOAT:
            spellings += [text_of(float(meaning)), repr(float(meaning))]
            if "." in text_of(float(meaning)):
                # A frame's float32 has more digits as a Python number than in a file.
                spellings += [text_of(single := np.float32(meaning)), str(single)]
        elif meaning in ("true", "false"):
            spellings += [entry.lower(), entry.capitalize(), entry.upper()]
        ids |= {each: at for each in spellings if each not in ids}
    return ids | {entry: at for at, entry in enumerate(vocabulary)}


def word_ids(vocabulary: Sequence[str]) -> dict[str, int]:
    """The id of each word as it is listed, in lower case, capitalized, and in capitals."""
    cases = (str.upper, str.capitalize, str.lower, str)
    spellings = ((case(word), at) for case in cases for at, word in enumerate(vocabulary))
    return {form: at for word, at in spellings for form in _unicode_forms(word)}


def _unicode_forms(text: str) -> list[str]:
    """macOS writes an accent apart from its letter."""
    return [normalize("NFC", text), normalize("NFD", text)]


def words_of(texts: pa.Array) -> pa.Array:
    """For each text, the list of what `WORD` finds in it, perhaps with "" among them."""
    spaced = pc.replace_substring_regex(texts.fill_null(""), f"([{_SPACELESS}])", r" \1 ")
    return pc.split_pattern_regex(spaced, f"[{_BETWEEN}]+")
