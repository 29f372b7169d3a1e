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
_CODE_PAGES = (
    *("cp1252", "cp1251", "koi8-r", "cp1253", "cp1255", "cp1256", "cp874"),
    *("cp932", "euc_jis_2004", "cp949", "gb18030", "big5hkscs"),
)
# chardet ranks by pairs of bytes, so a table's digits would drown the few words of its header.
# They go in fours, which keeps UTF-16 in step.
_NUMBERS = re.compile(rb"(?<![\x80-\xff])(?:[\t-?]{4})+")
_BYTES_BEFORE, _BYTES_SEEN = 1 << 7, 1 << 16
_REMEDY = "Save it as UTF-8."


def decode_text(content: bytes, source: PathLike, *, warn: bool = True) -> str:
    """Decode a whole file as `as_utf8` does."""
    return "".join(map(from_utf8, as_utf8([content], source, warn=warn)))


def from_utf8(data: bytes) -> str:
    """The text of what `as_utf8` gave."""
    return data.decode(errors="surrogatepass")


def to_utf8(text: str) -> bytes:
    """The inverse of `from_utf8`."""
    return text.encode(errors="surrogatepass")


def as_utf8(
    chunks: Iterable[bytes],
    source: PathLike,
    encoding: str | None = None,
    remedy: str = _REMEDY,
    *,
    warn: bool = True,
) -> Iterator[bytes]:
    """Text in the given `encoding`, or else in the likeliest, with a warning if not Unicode.

    Each piece is whole characters. A byte-order mark is dropped and line ends are kept. The text
    does not depend on where the chunks are cut. `source` names the file in messages, and `remedy`
    ends them.
    """

    def guessed(outcome: str) -> None:
        if warn:
            warnings.warn(f"{source} is not Unicode, and {outcome}. {remedy}", stacklevel=1)

    feeds = returns = 0
    started = False
    try:
        for data in _recoded(chunks, encoding) if encoding else _detected(iter(chunks), guessed):
            if data:
                feeds += count_byte(data, b"\n")
                returns += 0 if feeds else count_byte(data, b"\r")
                yield data if started else data.removeprefix(codecs.BOM_UTF8)
                started = True
    except _Undecodable as fault:
        line = 1 + (feeds + fault.before.count("\n") or returns + fault.before.count("\r"))
        raise FileFormatError(f"{source}, line {line}: {fault.reason}. {remedy}") from None


def count_byte(data: bytes, byte: bytes) -> int:
    """Several times quicker than `data.count`."""
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord(byte)))


class _Undecodable(Exception):
    """Decoding stopped for `reason`, after giving the text `before`."""

    def __init__(self, before: str, reason: str) -> None:
        self.before, self.reason = before, reason


def _recoded(chunks: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    decoder = codecs.getincrementaldecoder(encoding)()
    is_utf8, begun = codecs.lookup(encoding).name == "utf-8", b""
    try:
        for chunk in chunks:
            text = decoder.decode(chunk)
            if is_utf8:
                # Encoding it again would take longer than all else here.
                data, begun = begun + chunk, decoder.getstate()[0]
                yield data[: len(data) - len(begun)]
            else:
                yield to_utf8(text)
        yield to_utf8(decoder.decode(b"", final=True))
    except UnicodeDecodeError as error:
        raise _Undecodable(
            error.object[: error.start].decode(encoding, "replace"),
            f"byte 0x{error.object[error.start]:02X} is not valid {encoding} ({error.reason})",
        ) from None
    except UnicodeError as error:
        raise _Undecodable("", f"this is not {encoding} ({error})") from None


def _detected(chunks: Iterator[bytes], guessed: Callable[[str], None]) -> Iterator[bytes]:
    """ASCII is the same in all, so chardet is shown the place where that ends."""
    held = b""
    for chunk in chunks:
        if not chunk.isascii() or 0 in chunk:
            held += chunk
            break
        if len(chunk) >= _BYTES_BEFORE:
            yield held
            held = b""
        held += chunk
    else:
        yield held
        return
    import chardet

    plain = re.match(rb"[\x01-\x7f]*", held)
    end = plain.end() if plain else 0
    start = max(0, end - _BYTES_BEFORE)
    while len(held) <= start + _BYTES_SEEN and (more := next(chunks, None)) is not None:
        held += more
    seen = held[start : start + _BYTES_SEEN]
    encoding = chardet.detect(
        _NUMBERS.sub(b"", seen), include_encodings=_UNICODE + _CODE_PAGES, compat_names=False
    )["encoding"]
    if encoding is None:
        reason = f"found byte 0x{held[end]:02X}, and this is a binary file, not text"
        raise _Undecodable(held[:end].decode("ascii"), reason)
    if encoding not in _UNICODE:
        word = re.search(r"\w{0,20}[^\0-\x7f]\w{0,20}", seen.decode(encoding, "replace"))
        guessed(
            f"is read as {encoding} by a guess" + (f", which gives {word[0]!r}" if word else "")
        )
    encoding = "utf-8" if encoding in ("ascii", "utf-8-sig") else encoding
    yield from _recoded(chain([held], chunks), encoding)
