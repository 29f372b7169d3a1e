"""Opening data files, gzipped or not."""

import errno
import gzip
import os
import stat
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path

from oarlock.base.errors import FileFormatError
from oarlock.base.files import PathLike, as_path, file_errors

_GZIP = b"\x1f\x8b"
_OTHER_ARCHIVES = {b"PK\x03\x04": "zip", b"\xfd7zXZ\x00": "xz", b"\x28\xb5\x2f\xfd": "Zstandard"}


def existing_file(path: PathLike) -> Path:
    """Check `path` without opening it, and fix it against later changes of directory."""
    file = as_path(path)
    with file_errors("read", file):
        if stat.S_ISDIR(file.stat().st_mode):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
    return file.absolute()


@contextmanager
def open_data(path: Path) -> Iterator[BufferedIOBase]:
    """Open a file for reading bytes, and unpack it on the way if its content is gzip."""
    with file_errors("read", path), path.open("rb") as file:
        head = file.peek(8)
        for mark, kind in _OTHER_ARCHIVES.items():
            if head.startswith(mark):
                if path.suffix.lower() in (".xlsx", ".xlsm", ".ods", ".numbers"):
                    raise FileFormatError(f"{path} is a spreadsheet. Save its table as CSV.")
                raise FileFormatError(
                    f"{path} is a {kind} archive, and only plain and gzip files can be read. "
                    "Unpack it first."
                )
        if not head.startswith(_GZIP):
            yield file
            return
        try:
            with gzip.GzipFile(fileobj=file) as unpacked:
                yield unpacked
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise FileFormatError(
                f"{path} is a gzip file that is cut short or damaged ({error}). "
                "Copy or download it again."
            ) from error
