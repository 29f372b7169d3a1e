"""What the tables in files have in common."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from oarlock.base.errors import ArgumentError, FileFormatError
from oarlock.base.files import file_errors
from oarlock.readers.sources.tabular.table import Table

T = TypeVar("T")


class FileTable(Table):
    """What has been found out about it is kept until the file changes."""

    def __init__(self, file: Path, day_first: bool | None) -> None:
        super().__init__(str(file), day_first)
        self.file = plain_file(file)
        self._stamp: tuple[int, ...] = ()

    def fingerprint(self) -> str:
        return self._once("checksum", self._checksum)

    def _once(self, key: object, find: Callable[[], T]) -> T:
        with file_errors("read", self.file):
            status = self.file.stat()
        stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        if stamp != self._stamp:
            self._stamp, self._known = stamp, {}
        return super()._once(key, find)

    def _changed(self) -> FileFormatError:
        return FileFormatError(f"{self.name} has changed while it was being read. Read it again.")

    def _checksum(self) -> str:
        crc = 0
        with file_errors("read", self.file), self.file.open("rb") as stream:
            while chunk := stream.read(1 << 20):
                crc = zlib.crc32(chunk, crc)
            return f"{stream.tell()} bytes {crc:08x}"


def plain_file(file: Path) -> Path:
    """Refuse a pipe, whose first reading would leave nothing for the second."""
    if not file.is_file():
        raise ArgumentError(f"{file} is read more than once, so it must be a plain file.")
    return file
