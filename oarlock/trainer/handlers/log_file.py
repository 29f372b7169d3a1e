"""A file of lines that a resumed run continues exactly, and that never loses another run's."""

import shutil
import warnings
import zlib
from collections.abc import Sequence
from itertools import count, islice
from pathlib import Path
from typing import BinaryIO, NamedTuple

from oarlock.base.errors import ArgumentError, FileAccessError
from oarlock.base.files import atomic_path, file_errors, sync, sync_folder

_MOST_COPIES = 2


class Mark(NamedTuple):
    """How far a run has written. A header that has grown since then does not change it."""

    lines: int = 0
    checksum: int = 0

    def after(self, line: bytes) -> "Mark":
        """The mark one line later."""
        return Mark(self.lines + 1, zlib.crc32(_bare(line), self.checksum))


class LogFile:
    """Lines under an optional CSV header, which may gain columns on its right.

    The file can hold more than the run has written: what a killed run wrote after its checkpoint,
    or an earlier run's log. Those lines stay while the run repeats them. If it does not, the file
    is copied to a free name before they are cut off. No file is held open between calls.
    """

    def __init__(self, path: Path, has_header: bool) -> None:
        self.path = path
        self.mark = Mark()
        self._has_header = has_header
        self._header = b""
        self._end = 0
        # The file's size when it was last seen. None says that it must be read again.
        self._size: int | None = None
        self._synced = True
        self._copies = 0

    def go_back(self, mark: Mark) -> None:
        """Go on from an earlier mark."""
        if mark != self.mark:
            self.mark, self._size = mark, None

    def begin(self) -> None:
        """Make the file if need be, and find the mark in it."""
        self._copies = 0
        self._look()

    def append(self, header: bytes, width: int, lines: Sequence[bytes]) -> None:
        """Add lines, given with their ends. In a CSV file each has `width` commas."""
        self._look()
        with file_errors("write the log", self.path):
            if (_bare(self._header) + b",").startswith(_bare(header) + b","):
                lines = lines[self._skip_repeated(lines) :]
            if not lines:
                return
            if self._end != self._size or self._header != header:
                self._rewrite(header, width, lines)
                return
            with self.path.open("ab") as file:
                file.write(b"".join(lines))
            self._synced = False
            for line in lines:
                self._pass(line)
            self._size = self._end

    def finish(self, header: bytes, width: int) -> None:
        """Leave nothing in the file but what the run has written."""
        self._look()
        if self._end != self._size:
            with file_errors("write the log", self.path):
                self._rewrite(header, width)

    def sync(self) -> None:
        """Flush to disk, so that no checkpoint is ahead of the file."""
        if not self._synced:
            with file_errors("write the log", self.path):
                sync(self.path)
            self._synced = True

    def _look(self) -> None:
        with file_errors("write the log", self.path):
            if not self.path.exists():
                self.path.parent.mkdir(parents=True, exist_ok=True)
                self.path.touch()
                sync_folder(self.path.parent)
            elif not self.path.is_file():
                raise ArgumentError(f"The log {self.path} is not a plain file. Name a file.")
            if self._size != self.path.stat().st_size:
                self._find_mark()

    def _pass(self, line: bytes) -> None:
        self.mark, self._end = self.mark.after(line), self._end + len(line)

    def _find_mark(self) -> None:
        wanted, found = self.mark, Mark()
        with self.path.open("rb") as file:
            self._header = _read_header(file) if self._has_header else b""
            for line in islice(file, wanted.lines):
                if line.endswith(b"\n"):
                    found = found.after(line)
            self._end = file.tell()
        self._size = self.path.stat().st_size
        if found != wanted:
            self.mark, self._header, self._end = Mark(), b"", 0
            warnings.warn(
                f"{self.path} no longer holds the {wanted.lines} rows that this run logged "
                "earlier, so the log starts again from here.",
                stacklevel=1,
            )

    def _skip_repeated(self, lines: Sequence[bytes]) -> int:
        if self._end == self._size:
            return 0
        with self.path.open("rb") as file:
            file.seek(self._end)
            for at, line in enumerate(lines):
                there = file.readline()
                if not there.endswith(b"\n") or _bare(there) != _bare(line):
                    return at
                self._pass(there)
        return len(lines)

    def _rewrite(self, header: bytes, width: int, lines: Sequence[bytes] = ()) -> None:
        """Replace the file by this header, the lines up to the mark, and then these."""
        copy = self._copy() if self._holds_more() else None
        with (
            atomic_path(self.path) as temporary,
            temporary.open("wb") as new,
            self.path.open("rb") as old,
        ):
            new.write(header)
            old.seek(len(self._header))
            for line in map(_bare, islice(old, self.mark.lines)):
                new.write(line + b"," * (width - line.count(b",")) + b"\n")
            new.writelines(lines)
        for line in lines:
            self._pass(line)
        self._header = header
        self._end = self._size = self.path.stat().st_size
        if copy:
            warnings.warn(
                f"{self.path} held rows that this run did not repeat. It is kept as {copy}.",
                stacklevel=1,
            )

    def _holds_more(self) -> bool:
        """Whether cutting would lose more than the half line that a kill can leave."""
        if not self.mark.lines:
            return bool(self._size)
        with self.path.open("rb") as file:
            file.seek(self._end)
            return file.readline().endswith(b"\n")

    def _copy(self) -> Path:
        # Two writers would go on setting each other's rows aside until the disk was full.
        if self._copies == _MOST_COPIES:
            raise FileAccessError(
                f"Something else keeps writing to the log {self.path}. Give each log of each run "
                "a file of its own."
            )
        self._copies += 1
        names = (self.path.with_name(f"{self.path.stem}.{n}{self.path.suffix}") for n in count(1))
        copy = next(name for name in names if not name.exists())
        with atomic_path(copy) as temporary:
            shutil.copyfile(self.path, temporary)
        return copy


def _bare(line: bytes) -> bytes:
    return line.rstrip(b",\r\n")


def _read_header(file: BinaryIO) -> bytes:
    """A quoted name may hold line ends."""
    lines, quotes = [], 0
    for line in file:
        lines.append(line)
        quotes += line.count(b'"')
        if quotes % 2 == 0:
            break
    return b"".join(lines)
