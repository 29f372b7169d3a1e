"""IDX, MNIST's array format: two zero bytes, a type, a count of axes, their sizes, the data."""

import math
import os
import struct
from collections.abc import Iterator
from gzip import GzipFile
from io import BufferedIOBase
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.base.errors import FileFormatError
from oarlock.base.files import PathLike
from oarlock.base.memory import shortfall
from oarlock.readers.protocol import Reader
from oarlock.readers.seeking import SeekingReader, array_fingerprint
from oarlock.readers.sources.streams import existing_file, open_data
from oarlock.readers.transforms.snapshots import snapshot

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_MOST_AXES = 32
_CHUNK = 1 << 20
# The deflate format cannot pack more bytes than this into one.
_BEST_GZIP_RATIO = 1032


def idx(path: PathLike) -> Reader[Any]:
    """The rows of an IDX file, gzipped or not, in the file's type and this machine's byte order.

    Each pass reads and checks the whole file before it gives the first row.
    """
    file = existing_file(path)

    def rows(first: int) -> Iterator[Any]:
        yield from map(snapshot, read_idx(file)[first:])

    def fingerprint() -> str:
        return array_fingerprint(read_idx(file))

    # Taking a pipe's fingerprint would use up its data.
    return SeekingReader(rows, fingerprint if file.is_file() else None)


def read_idx(path: Path) -> NDArray[Any]:
    """The array in an IDX file."""
    with open_data(path) as stream:
        dtype, shape = _read_header(stream, path)
        size = math.prod(shape) * dtype.itemsize

        def misfit(held: str) -> FileFormatError:
            return FileFormatError(
                f"{path} holds {held} bytes of data, but its header gives {dtype.name} of shape "
                f"{shape}, which is {size:,} bytes. It is cut short or damaged: copy or download "
                "it again."
            )

        if path.is_file():
            stored = path.stat().st_size
            if not isinstance(stream, GzipFile):
                if size != stored - stream.tell():
                    raise misfit(f"{stored - stream.tell():,}")
            elif size > stored * _BEST_GZIP_RATIO:
                raise misfit(f"at most {stored * _BEST_GZIP_RATIO:,}")
        if problem := shortfall(size):
            raise FileFormatError(
                f"{path} has a header that gives {dtype.name} of shape {shape}, which {problem}. "
                "If the file is not damaged, split it, or map it with np.memmap and use np_array."
            )
        if isinstance(stream, GzipFile) and path.is_file():
            start = stream.tell()
            if _stated_length(path) != (start + size) % 2**32:
                # Either the header is wrong or the file has several members. Count, keeping none.
                if (held := stream.seek(start + size + 1) - start) != size:
                    raise misfit(f"{held:,}" if held < size else f"more than {size:,}")
                stream.seek(start)
        # Memory grows with what is really there, never with what the header claims.
        data = bytearray()
        while len(data) <= size and (chunk := stream.read(_CHUNK)):
            data += chunk
        if len(data) != size:
            raise misfit(f"{len(data):,}" if len(data) < size else f"more than {size:,}")
    array = np.frombuffer(data, dtype).reshape(shape)
    return array if dtype.isnative else array.byteswap(inplace=True).view(dtype.newbyteorder("="))


def _stated_length(path: Path) -> int:
    """The unpacked length of a gzip file's last member, modulo 2**32."""
    with path.open("rb") as file:
        file.seek(-4, os.SEEK_END)
        return int.from_bytes(file.read(4), "little")


def _read_header(stream: BufferedIOBase, path: Path) -> tuple[np.dtype[Any], tuple[int, ...]]:
    magic = stream.read(4)
    if (
        len(magic) < 4
        or any(magic[:2])
        or magic[2] not in _DTYPES
        or not 0 < magic[3] <= _MOST_AXES
    ):
        found = f"starts with the bytes {magic.hex(' ')}" if magic else "is empty"
        raise FileFormatError(
            f"{path} is not an IDX file: it {found}, where two zero bytes, a type code and a count "
            f"of 1 to {_MOST_AXES} axes are needed. Check the path, or download the file again."
        )
    sizes = stream.read(4 * magic[3])
    if len(sizes) < 4 * magic[3]:
        raise FileFormatError(
            f"{path} ends inside its header, which needs {4 + 4 * magic[3]} bytes but has "
            f"{4 + len(sizes)}. Copy or download it again."
        )
    shape = struct.unpack(f">{magic[3]}I", sizes)
    if not 0 < math.prod(shape[1:]) < 2**48:
        raise FileFormatError(
            f"{path} has a header that gives the shape {shape}, whose rows are empty or impossibly "
            "large. It is damaged: copy or download it again."
        )
    return np.dtype(_DTYPES[magic[2]]), shape
