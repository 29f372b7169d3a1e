"""Weight files that are one protobuf message.

A message that is cut between two fields is still a message, with fewer tensors. So ours start with
a seal: a field that no schema has and every reader skips, with the length and CRC-32 of the rest.
A program that edits the message moves that field to the end, where it no longer counts.
"""

import struct
import zlib
from collections.abc import Iterable
from pathlib import Path

from google.protobuf.message import Message

from oarlock.base.errors import ArgumentError, FileFormatError
from oarlock.base.files import atomic_path, file_errors
from oarlock.parameters.formats.common import check_room
from oarlock.proto.arrays import field_head
from oarlock.proto.io import MOST_BYTES, read_content

SEAL_FIELD = 999

_MARK = b"\0oarlock"
_FIGURES = struct.Struct("<cII")
_HEAD = field_head(SEAL_FIELD, len(_MARK) + _FIGURES.size)
_START = _HEAD + _MARK
_SIZE = len(_START) + _FIGURES.size


def write_sealed(pieces: Iterable[Message], kind: bytes, path: Path) -> None:
    """Write the message that is the sum of `pieces`, one at a time, under a one-letter `kind`."""
    size = checksum = 0
    with atomic_path(path) as temporary, temporary.open("wb") as file:
        file.seek(_SIZE)
        for piece in pieces:
            content = piece.SerializeToString()
            size, checksum = size + len(content), zlib.crc32(content, checksum)
            if _SIZE + size > MOST_BYTES:
                raise ArgumentError(
                    f"{path} would pass 2 GiB, which no protobuf message can. Save as .safetensors."
                )
            file.write(content)
        file.seek(0)
        file.write(_START + _FIGURES.pack(kind, size, checksum))


def read_sealed(path: Path) -> tuple[bytes, bytes | None]:
    """A file's content, and the kind that its seal names. Other programs' files have none."""
    with file_errors("read", path):
        # The content, the message and the arrays.
        check_room(3 * min(path.stat().st_size, MOST_BYTES), path)
    content = read_content(path)
    # Either half tells, so that damage to the seal itself does not turn the check off.
    if not content.startswith(_HEAD) and _MARK not in content[: len(_START) + 1]:
        return content, None
    kind, size, checksum = _FIGURES.unpack(content[len(_START) : _SIZE].ljust(_FIGURES.size))
    if len(content) != _SIZE + size or zlib.crc32(memoryview(content)[_SIZE:]) != checksum:
        raise FileFormatError(
            f"{path} is cut short or damaged: it does not match its length and checksum."
        )
    return content, kind


def text_of(name: str | bytes, path: Path) -> str:
    """A string field's value, which proto2 hands over as bytes if it is not UTF-8."""
    if isinstance(name, bytes):
        raise FileFormatError(f"{path} is damaged: the name {name[:40]!r} is not UTF-8 text.")
    return name
