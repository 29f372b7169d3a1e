"""Finding a name however it is spelled."""

import unicodedata
from collections.abc import Collection


def find_name(name: str, names: Collection[object]) -> str | None:
    """`name` if it is among `names`, or else the only one that differs from it in letter case."""
    if name in names:
        return name
    wanted = _folded(name)
    found = {each for each in names if isinstance(each, str) and _folded(each) == wanted}
    return found.pop() if len(found) == 1 else None


def _folded(name: str) -> str:
    # macOS stores an accent as a character of its own.
    return unicodedata.normalize("NFC", name).casefold()
