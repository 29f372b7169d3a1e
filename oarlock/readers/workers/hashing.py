"""Refusing `hash` of text in a worker process, where it would not be what the parent gets."""

import builtins
import sys
import sysconfig

from oarlock.base.errors import ArgumentError

_hash = hash


def hash_of_text() -> int:
    """A number that is equal in two processes if they hash text alike."""
    return _hash("oarlock")


def refuse_hashing_text() -> None:
    """From now on, in the user's own functions. Sets, dicts and libraries hash as they did."""
    standard = sysconfig.get_path("stdlib")

    def checked(value: object, /) -> int:
        if _holds_text(value):
            code = sys._getframe(1).f_code
            file = code.co_filename
            is_library = file.startswith((standard, "<frozen")) or "-packages" in file
            if code.co_name != "__hash__" and not is_library:
                raise ArgumentError(
                    f"{code.co_name} calls hash() on text in a worker process of xmap_readers, "
                    "where that gives other numbers than in your own process. Use "
                    "zlib.crc32(text.encode()), or start Python with PYTHONHASHSEED=0."
                )
        return _hash(value)

    builtins.hash = checked


def _holds_text(value: object) -> bool:
    if isinstance(value, tuple | frozenset):
        return any(map(_holds_text, value))
    return isinstance(value, str | bytes)
