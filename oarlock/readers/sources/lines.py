"""The lines of a text file."""

from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from io import IncrementalNewlineDecoder
from itertools import chain

from oarlock.base.checks import describe
from oarlock.base.errors import ArgumentError
from oarlock.base.files import PathLike
from oarlock.base.text import as_utf8, from_utf8
from oarlock.readers.protocol import Reader
from oarlock.readers.sources.streams import existing_file, open_data

_CHUNK = 1 << 16
_REMEDY = "Pass the file's encoding as encoding=, or save it as UTF-8."


class TextFile:
    """A text file, gzipped or not, that can be read any number of times.

    Attributes:
        path: Absolute, and checked to exist.
    """

    def __init__(self, path: PathLike, encoding: str | None) -> None:
        self.path, self._encoding = existing_file(path), encoding
        if encoding is not None:
            try:
                "".encode(encoding)
            except (LookupError, TypeError, ValueError):
                raise ArgumentError(
                    "encoding must name a text encoding, such as 'utf-8' or 'cp1251', got "
                    f"{describe(encoding)}."
                ) from None

    def utf8(self) -> Generator[bytes, None, None]:
        """The text as it is written, in UTF-8, and cut between any two characters."""
        with open_data(self.path) as stream:
            chunks = iter(partial(stream.read, _CHUNK), b"")
            yield from as_utf8(chunks, self.path, self._encoding, _REMEDY)

    def lines(self) -> Generator[str, None, None]:
        """The lines, without their ends."""
        with closing(self.utf8()) as pieces:
            yield from split_lines(map(from_utf8, pieces))


def text_file(path: PathLike, encoding: str | None = None) -> Reader[str]:
    """The lines of a text file, gzipped or not, without their line ends.

    Without `encoding`, Unicode is recognized, and a code page is guessed with a warning. Lines end
    at LF or CRLF, or at CR in a file that has no LF between its lines.
    """
    return TextFile(path, encoding).lines


def split_lines(pieces: Iterator[str]) -> Iterator[str]:
    """The lines of a text that is cut anywhere."""
    # A stray CR inside a line is data: splitting there would put this file out of step with its
    # labels. So CR ends lines only if the start of the file shows no other line end.
    head = _head(pieces)
    following = next(pieces, "")
    body = head + following
    if body.endswith("\n"):
        body = body.rstrip("\r\n")
    pieces = chain([head, following], pieces)
    if "\r" in body and "\n" not in body:
        pieces = _with_line_feeds(pieces)
    held: list[str] = []
    for piece in pieces:
        *whole, rest = piece.split("\n")
        if whole:
            whole[0] = "".join([*held, whole[0]])
            held.clear()
            yield from map(_trim, whole)
        held.append(rest)
    if last := "".join(held):
        yield _trim(last)


def _trim(line: str) -> str:
    # Files that were joined end to end keep their byte-order marks, each at the start of a line.
    return line.rstrip("\r").removeprefix("\ufeff")


def _head(pieces: Iterator[str]) -> str:
    """Take enough of the text to show its line ends: up to the first LF, or well past a CR."""
    taken: list[str] = []
    past_return = 0
    for piece in pieces:
        taken.append(piece)
        if past_return or "\r" in piece:
            past_return += len(piece)
        if "\n" in piece or past_return > 2 * _CHUNK:
            break
    return "".join(taken)


def _with_line_feeds(pieces: Iterator[str]) -> Iterator[str]:
    newlines = IncrementalNewlineDecoder(None, translate=True)
    yield from map(newlines.decode, pieces)
    yield newlines.decode("", final=True)
