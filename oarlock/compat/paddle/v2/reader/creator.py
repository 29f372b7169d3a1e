"""Readers of arrays and files."""

import glob
import gzip
import struct
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from oarlock import readers
from oarlock.base.errors import FileFormatError
from oarlock.base.files import PathLike, as_path, file_errors
from oarlock.compat.paddle.v2.pickles import plain_data
from oarlock.readers import Reader, text_file

__all__ = ["np_array", "recordio", "text_file"]

# A RecordIO chunk: this number, the checksum, the compressor, the size and the count of records.
_CHUNK, _MAGIC = struct.Struct("<5I"), 0x01020304
_PLAIN, _SNAPPY = 0, 1  # The third compressor is gzip.


def np_array(x: Any) -> Reader[Any]:
    """The rows of an array."""
    return readers.np_array(x)


def recordio(paths: PathLike | Sequence[PathLike], buf_size: int = 100) -> Reader[Any]:
    """The records of RecordIO files, which must be plain numbers, text, lists, tuples and dicts.

    `paths` is a list, or has commas between its paths. Each may be a pattern, such as "train-*".
    """
    patterns = list(map(str, paths)) if isinstance(paths, list | tuple) else str(paths).split(",")

    def records() -> Iterator[Any]:
        for pattern in patterns:
            for path in sorted(glob.glob(pattern)) or [pattern]:
                for record in _records(path):
                    yield plain_data(record, f"A record of {path}")

    return readers.buffered(records, buf_size)


def _records(path: str) -> Iterator[bytes]:
    with file_errors("read", path), as_path(path).open("rb") as file:
        while head := file.read(_CHUNK.size):
            magic, checksum, compressor, size, count = _CHUNK.unpack(head.ljust(_CHUNK.size))
            records = None
            if magic == _MAGIC and zlib.crc32(content := file.read(size)) == checksum:
                with suppress(ValueError, OSError, EOFError, StopIteration, zlib.error):
                    records = _split(content, compressor)
            if records is None or len(records) != count:
                raise FileFormatError(f"{path} is cut short or damaged, or is no RecordIO file.")
            yield from records


def _split(content: bytes, compressor: int) -> list[bytes]:
    """Each record follows four bytes of length."""
    if compressor != _PLAIN:
        content = _unframed(content) if compressor == _SNAPPY else gzip.decompress(content)
    records, end = [], 0
    while end < len(content):
        start = end + 4
        end = start + int.from_bytes(content[end:start], "little")
        records.append(content[start:end])
    return records


def _unframed(stream: bytes) -> bytes:
    """Snappy's frames: a type, three bytes of length, and in those with data a checksum first."""
    parts, end = [], 0
    while end < len(stream):
        kind, start = stream[end], end + 4
        end = start + int.from_bytes(stream[end + 1 : start], "little")
        if kind in (0, 1):
            data = stream[start + 4 : end]
            parts.append(data if kind else _decompressed(data))
    return b"".join(parts)


def _decompressed(block: bytes) -> bytes:
    import pyarrow

    # A block starts with its full size, seven bits a byte.
    digits = block[: 1 + next(at for at, byte in enumerate(block) if byte < 128)]
    size = sum((byte & 127) << 7 * at for at, byte in enumerate(digits))
    return bytes(pyarrow.decompress(block, size, "snappy", asbytes=True))
