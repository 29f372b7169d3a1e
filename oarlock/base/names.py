"""Finding a name however it is spelled."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable
from functools import lru_cache
from itertools import permutations

TO_FULL_WIDTH = {code: code + 0xFEE0 for code in range(0x21, 0x7F)}
_FROM_FULL_WIDTH = {wide: code for code, wide in TO_FULL_WIDTH.items()}
_BETWEEN_WORDS = re.compile(r"(?<=\w)[\s_-]+(?=[\w(\[])|(?<=[a-z])(?=[A-Z])")
_MINUS = re.compile(r"(?<=[\s_])-(?=\d)")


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


def find_names(wanted: Iterable[str], names: Collection[object]) -> dict[str, str | None]:
    """`find_name` for each. Two never share one: `T` is not found as `t` if `t` is wanted too."""
    found = {name: find_name(name, names) for name in wanted}
    if len(set(found.values())) == len(found):
        return found
    uses = Counter(found.values())
    return {name: own if own == name or uses[own] == 1 else None for name, own in found.items()}


def namesakes(names: Collection[str]) -> dict[str, list[str]]:
    """For each name, the others that `find_name` would take for it."""
    groups: dict[object, list[str]] = {}
    for name in names:
        for spelling in enumerate([_folded(name), _as_words(name)]):
            groups.setdefault(spelling, []).append(name)
    found: dict[str, list[str]] = {name: [] for name in names}
    for group in groups.values():
        for name, other in permutations(group, 2):
            found[name].append(other)
    return found


def _folded(name: str) -> str:
    # macOS stores an accent as a character of its own.
    return unicodedata.normalize("NFC", name.strip()).casefold()


@lru_cache(4096)
def _as_words(name: str) -> str:
    # `lag_-1` is not `lag_1`.
    narrow = name.translate(_FROM_FULL_WIDTH)
    return _folded(_BETWEEN_WORDS.sub(" ", _MINUS.sub("minus ", narrow)))
