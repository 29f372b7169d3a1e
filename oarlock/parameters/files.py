"""Weights as safetensors files."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from oarlock.base.errors import ArgumentError, FileAccessError, FileFormatError
from oarlock.base.files import atomic_path, file_errors
from oarlock.parameters.formats.common import check_room, type_name

FORMAT_VERSION = "1"

_FLOAT_TYPES = ("float16", "bfloat16", "float32", "float64")


def write_weights(arrays: Mapping[str, NDArray[Any]], path: Path) -> None:
    """Write arrays atomically. safetensors sorts them, so the order is noted too."""
    # The library would write some of these, to a file that it then cannot read.
    for name, array in arrays.items():
        if name == "__metadata__":
            raise ArgumentError(f"safetensors reserves the name {name!r}. Rename that parameter.")
        if array.dtype.kind not in "biu" and array.dtype.name not in _FLOAT_TYPES:
            raise ArgumentError(
                f"Parameter {name!r} is {type_name(array)}, which safetensors cannot hold. Convert "
                f"it to one of {', '.join(_FLOAT_TYPES)}, or leave it out."
            )
    metadata = {"oarlock.format": FORMAT_VERSION, "oarlock.order": json.dumps(list(arrays))}
    with atomic_path(path) as temporary:
        try:
            save_file(row_major(arrays), temporary, metadata)
        except SafetensorError as error:
            raise FileAccessError(f"Cannot write {path}: {error}.") from error


def row_major(arrays: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """safetensors copies an array's memory as it lies, whatever its strides."""
    return {name: np.asarray(array, order="C") for name, array in arrays.items()}


def read_weights(path: Path) -> dict[str, NDArray[Any]]:
    """Read every array of a safetensors file, which need not be one of ours."""
    with file_errors("read", path):
        # Python's errors for a folder or a missing file are clearer than the library's.
        path.open("rb").close()
        try:
            with safe_open(path, framework="numpy") as file:
                # The library has checked the header against the file's size. A pool copies these.
                check_room(2 * path.stat().st_size, path)
                metadata = file.metadata() or {}
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except MemoryError as error:
            raise FileFormatError(f"{path} is too large for this process's memory.") from error
        except (SafetensorError, AttributeError, TypeError) as error:
            raise FileFormatError(
                f"{path} is not a whole safetensors file of types that NumPy holds ({error})."
            ) from error
    if (version := metadata.get("oarlock.format", FORMAT_VERSION)) != FORMAT_VERSION:
        raise FileFormatError(
            f"{path} has weight format {version}, and this version of oarlock reads format "
            f"{FORMAT_VERSION}. Upgrade oarlock to read it."
        )
    try:
        rank = {name: at for at, name in enumerate(json.loads(metadata.get("oarlock.order", "[]")))}
    except (ValueError, TypeError, RecursionError) as error:
        raise FileFormatError(f"{path} has a damaged list of parameter names.") from error
    return {name: arrays[name] for name in sorted(arrays, key=lambda n: rank.get(n, len(rank)))}
