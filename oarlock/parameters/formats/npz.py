"""NumPy's `.npz`, without pickles."""

import io
import math
import struct
import zipfile
import zlib
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from oarlock.base.errors import ArgumentError, FileFormatError, OarlockError
from oarlock.base.files import atomic_path, file_errors
from oarlock.parameters.formats.common import (
    Arrays,
    Weights,
    by_name,
    check_member_names,
    check_room,
    check_types,
)

MAGIC = (b"PK\3\4", b"PK\5\6")

_TYPES = ["float16", "float32", "float64", "complex64", "complex128", "bool", "bytes"]
_TYPES += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_END = struct.Struct("<4s6xH10x")
_HEADER_READERS = {(1, 0): npy.read_array_header_1_0}
_MANY = 0xFFFF
# zipfile and NumPy report damage in all these ways.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, struct.error)
_BAD_HEADER = (ValueError, TypeError, SyntaxError, TokenError, OverflowError)


def read_npz(path: Path) -> Weights:
    """The arrays of a plain or compressed archive, each checked against its CRC."""
    with file_errors("read", path), path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                members = archive.infolist()
                check_room(sum(member.file_size for member in members), path)
                pairs = [_read_member(archive, member, path) for member in members]
            file.seek(-_END.size, io.SEEK_END)
            mark, count = _END.unpack(file.read())
        except OarlockError:
            raise
        except _DAMAGE + _BAD_HEADER as error:
            raise FileFormatError(f"{path} is not a whole .npz file ({error}).") from error
    # zipfile does not compare the members that it finds with the number that the archive states.
    if mark == MAGIC[1] and count not in (len(pairs), _MANY):
        raise FileFormatError(f"{path} is damaged: it has {len(pairs)} of its {count} arrays.")
    return Weights(by_name(pairs, path))


def write_npz(arrays: Arrays, path: Path) -> None:
    """Write what `numpy.savez` would, which however takes some names for its own arguments."""
    check_types(arrays, _TYPES, "an .npz file")
    check_member_names(arrays, "an .npz file")
    with atomic_path(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        for name, array in arrays.items():
            values = _without_objects(name, array)
            # NumPy would keep the layout in memory, and so write equal arrays differently.
            values = np.asarray(values, values.dtype.newbyteorder("<"), order="C")
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                npy.write_array(member, values, allow_pickle=False)


def _read_member(
    archive: zipfile.ZipFile, member: zipfile.ZipInfo, path: Path
) -> tuple[str, NDArray[Any]]:
    name = member.filename.removesuffix(".npy")
    if name == member.filename or member.compress_type not in (0, zipfile.ZIP_DEFLATED):
        raise FileFormatError(
            f"{path} is a zip archive, but its {name!r} is not a NumPy array. Nothing is "
            "unpickled, so save other programs' checkpoints as safetensors first."
        )
    content = archive.read(member)
    file = io.BytesIO(content)
    read_header = _HEADER_READERS.get(npy.read_magic(file), npy.read_array_header_2_0)
    shape, fortran, dtype = read_header(file)
    if dtype.kind not in "biufcS":
        raise FileFormatError(f"Array {name!r} in {path} holds {dtype}, not numbers.")
    values = np.frombuffer(content, dtype, offset=file.tell())
    if values.size != math.prod(shape):
        raise FileFormatError(f"Array {name!r} in {path} does not fill its shape {shape}.")
    values = values.astype(dtype.newbyteorder("="), copy=False)
    return name, values.reshape(shape, order="F" if fortran else "C")


def _without_objects(name: str, array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype.kind != "O":
        return array
    if any(each.endswith(b"\0") for each in array.flat):
        raise ArgumentError(f"A string of {name!r} ends in a zero byte, which .npz would drop.")
    return array.astype(bytes)
