"""Decoding text files as people save them, whole or as a stream."""

import codecs
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

import numpy as np

from oarlock.base.errors import FileFormatError
from oarlock.base.files import PathLike

_UNICODE = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"),
    *("utf-32", "utf-32-le", "utf-32-be"),
)
# One for Latin letters, since a short text fits all of theirs alike, and those of other scripts.
_LATIN = ("cp1252",)
_OTHER_SCRIPTS = (
    *("cp1251", "koi8-r", "cp1253", "cp1255", "cp1256", "cp874"),
    *("cp932", "euc_jis_2004", "cp949", "gb18030", "big5hkscs"),
)
# Any word of those scripts has this. On lone accents and signs, chardet's ranking is chance.
_TWO_LETTERS = re.compile(rb"[\x80-\xff][@-~]?[\x80-\xff]")
_BYTES_BEFORE, _BYTES_SEEN = 1 << 7, 1 << 16
_REMEDY = "Save it as UTF-8."


def decode_text(content: bytes, source: PathLike, *, warn: bool = True) -> str:
    """Decode a whole file as `decode_stream` does."""
    return "".join(decode_stream([content], source, warn=warn))


def decode_stream(
    chunks: Iterable[bytes],
    source: PathLike,
    encoding: str | None = None,
    remedy: str = _REMEDY,
    *,
    warn: bool = True,
) -> Iterator[str]:
    """Decode in the given `encoding`, or else in the likeliest, with a warning if not Unicode.

    A byte-order mark is dropped and line ends are kept. The text does not depend on where the
    chunks are cut. `source` names the file in messages, and `remedy` ends them.
    """

    def guessed(outcome: str) -> None:
        if warn:
            warnings.warn(f"{source} is not Unicode, and {outcome}. {remedy}", stacklevel=1)

    feeds = returns = 0
    started = False
    try:
        for text in _decoded(chunks, encoding) if encoding else _detected(iter(chunks), guessed):
            if text:
                feeds += count_line_feeds(text.encode(errors="replace"))
                returns += 0 if feeds else text.count("\r")
                yield text if started else text.removeprefix("\ufeff")
                started = True
    except _Undecodable as fault:
        line = 1 + (feeds + fault.before.count("\n") or returns + fault.before.count("\r"))
        raise FileFormatError(f"{source}, line {line}: {fault.reason}. {remedy}") from None


def count_line_feeds(data: bytes) -> int:
    """Several times quicker than `data.count`."""
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))


class _Undecodable(Exception):
    """Decoding stopped for `reason`, after giving the text `before`."""

    def __init__(self, before: str, reason: str) -> None:
        self.before, self.reason = before, reason


def _decoded(chunks: Iterable[bytes], encoding: str) -> Iterator[str]:
    decoder = codecs.getincrementaldecoder(encoding)()
    try:
        yield from map(decoder.decode, chunks)
        yield decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        raise _Undecodable(
            error.object[: error.start].decode(encoding, "replace"),
            f"byte 0x{error.object[error.start]:02X} is not valid {encoding} ({error.reason})",
        ) from None
    except UnicodeError as error:
        raise _Undecodable("", f"this is not {encoding} ({error})") from None


def _detected(chunks: Iterator[bytes], guessed: Callable[[str], None]) -> Iterator[str]:
    """ASCII is the same in all, so chardet is shown the place where that ends."""
    held = b""
    for chunk in chunks:
        if not chunk.isascii() or 0 in chunk:
            held += chunk
            break
        if len(chunk) >= _BYTES_BEFORE:
            yield held.decode("ascii")
            held = b""
        held += chunk
    else:
        yield held.decode("ascii")
        return
    import chardet

    plain = re.match(rb"[\x01-\x7f]*", held)
    end = plain.end() if plain else 0
    start = max(0, end - _BYTES_BEFORE)
    while len(held) <= start + _BYTES_SEEN and (more := next(chunks, None)) is not None:
        held += more
    others = _OTHER_SCRIPTS if _TWO_LETTERS.search(held, start, start + _BYTES_SEEN) else ()
    encoding = chardet.detect(
        held[start:],
        max_bytes=_BYTES_SEEN,
        include_encodings=_UNICODE + _LATIN + others,
        compat_names=False,
    )["encoding"]
    if encoding is None:
        reason = f"found byte 0x{held[end]:02X}, and this is a binary file, not text"
        raise _Undecodable(held[:end].decode("ascii"), reason)
    if encoding not in _UNICODE:
        seen = held[start : start + _BYTES_SEEN].decode(encoding, "replace")
        word = re.search(r"\w{0,20}[^\0-\x7f]\w{0,20}", seen)
        guessed(
            f"is read as {encoding} by a guess" + (f", which gives {word[0]!r}" if word else "")
        )
    yield from _decoded(chain([held], chunks), "utf-8" if encoding == "ascii" else encoding)
