"""Finding a name however it is spelled."""

import re
import unicodedata
from collections.abc import Collection
from functools import lru_cache

_FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}
_BETWEEN_WORDS = re.compile(r"(?<=\w)[\s_-]+(?=[\w(\[])|(?<=[a-z])(?=[A-Z])")


def find_name(name: str, names: Collection[object]) -> str | None:
    """`name` if it is among `names`, or else the only one that differs from it in letter case.

    Failing that, the only one with the same words: `body_mass`, `bodyMass` and `Body Mass` are one.
    """
    if name in names:
        return name
    for fold in _folded, _as_words:
        wanted = fold(name)
        if found := {each for each in names if isinstance(each, str) and fold(each) == wanted}:
            return found.pop() if len(found) == 1 else None
    return None


def _folded(name: str) -> str:
    # macOS stores an accent as a character of its own.
    return unicodedata.normalize("NFC", name.strip()).casefold()


@lru_cache(4096)
def _as_words(name: str) -> str:
    return _folded(_BETWEEN_WORDS.sub(" ", name.translate(_FULL_WIDTH)))
