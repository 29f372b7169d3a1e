"""Decoding text files as people save them, whole or as a stream."""

import codecs
import re
from collections.abc import Iterable, Iterator
from itertools import chain

from oarlock.base.errors import FileFormatError
from oarlock.base.files import PathLike

# UTF-32's little-endian mark starts with UTF-16's, so it must be tried first.
_MARKS = {
    codecs.BOM_UTF32_LE: "UTF-32-LE",
    codecs.BOM_UTF32_BE: "UTF-32-BE",
    codecs.BOM_UTF16_LE: "UTF-16-LE",
    codecs.BOM_UTF16_BE: "UTF-16-BE",
    codecs.BOM_UTF8: "UTF-8",
}
_WESTERN = "Windows-1252"
_HIGH_RUN = re.compile(rb"[\x80-\xff]+")
# The lead byte 0xDF is left out: it is the German sharp s, which often meets a closing quote.
_UTF8_RUN = re.compile(
    rb"(?:[\xc2-\xde][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3})+"
)


class _Undecodable(Exception):
    """Decoding stopped for `reason`, after giving the text `before`."""

    def __init__(self, before: str, reason: str) -> None:
        self.before, self.reason = before, reason


def decode_text(content: bytes, source: PathLike) -> str:
    """Decode UTF-8, UTF-16 or UTF-32 with a byte-order mark, else UTF-8, else Windows-1252.

    The mark is dropped and line ends are kept. `source` names the file in errors.
    """
    return "".join(decode_stream([content], source))


def decode_stream(
    chunks: Iterable[bytes],
    source: PathLike,
    encoding: str | None = None,
    remedy: str = "Save it as UTF-8.",
) -> Iterator[str]:
    """Decode as `decode_text` does, or in the given `encoding`, a piece at a time.

    The text does not depend on where the chunks are cut. `remedy` ends an error's message.
    """
    chunks = iter(chunks)
    head = b""
    while len(head) < 4 and (chunk := next(chunks, None)) is not None:
        head += chunk
    encoding = encoding or next((_MARKS[mark] for mark in _MARKS if head.startswith(mark)), None)
    chunks = chain([head], chunks)
    feeds = returns = 0
    started = False
    try:
        for text in _decode_as(encoding, chunks) if encoding else _decode_unmarked(chunks):
            if text:
                feeds, returns = feeds + text.count("\n"), returns + text.count("\r")
                yield text if started else text.removeprefix("\ufeff")
                started = True
    except _Undecodable as fault:
        line = 1 + (feeds + fault.before.count("\n") or returns + fault.before.count("\r"))
        raise FileFormatError(f"{source}, line {line}: {fault.reason}. {remedy}") from None


def _decode_as(encoding: str, chunks: Iterable[bytes]) -> Iterator[str]:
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


def _decode_unmarked(chunks: Iterable[bytes]) -> Iterator[str]:
    """Let the first bytes outside ASCII choose the encoding, and hold the rest to it."""
    encoding = None
    for block in _whole_lines(chunks):
        if (at := block.find(0)) >= 0:
            raise _Undecodable(
                block[:at].decode("latin-1"),
                "found a zero byte, so this is a binary file, or UTF-16 or UTF-32 without a "
                "byte-order mark",
            )
        if block.isascii():
            yield block.decode("ascii")
            continue
        if encoding is None and (first := _HIGH_RUN.search(block)):
            encoding = "UTF-8" if _UTF8_RUN.match(first.group()) else _WESTERN
        if encoding == _WESTERN:
            _check_western(block)
        yield from _decode_as(encoding or "UTF-8", [block])


def _check_western(block: bytes) -> None:
    """Refuse bytes that Windows-1252, which accepts nearly anything, would turn into nonsense."""
    for found in _HIGH_RUN.finditer(block):
        run = found.group()
        if _UTF8_RUN.fullmatch(run):
            reason = (
                f"{run[:24].decode('utf-8', 'ignore')!r} looks like UTF-8, but earlier text is "
                "not UTF-8, so the file may mix two encodings"
            )
        elif len(set(run)) > 4:
            # No Western word has five different accented letters or signs in a row.
            reason = (
                f"this is not UTF-8, and as {_WESTERN} it would read "
                f"{run[:24].decode(_WESTERN, 'replace')!r}"
            )
        else:
            continue
        raise _Undecodable(block[: found.start()].decode("latin-1"), reason)


def _whole_lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Cut the stream at line ends only, so that no character is split."""
    held: list[bytes] = []
    for chunk in chunks:
        if end := max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1:
            yield b"".join([*held, chunk[:end]])
            held.clear()
        held.append(chunk[end:])
    yield b"".join(held)
