"""Paddle's file of one parameter, and its merged model, which is a config followed by those."""

import io
import struct
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from oarlock.base.errors import ArgumentError, ConfigError, FileFormatError
from oarlock.base.files import atomic_path, file_errors
from oarlock.parameters.formats.common import Arrays, Weights, by_name, check_room, check_types
from oarlock.proto import ModelConfig, ParameterConfig, TrainerConfig
from oarlock.proto.arrays import shaped
from oarlock.proto.io import parse_binary
from oarlock.proto.paddle_types import foreign_part
from oarlock.proto.shapes import parameter_shape, same_layout

HEADER = struct.Struct("<iIQ")
TYPES = ("float32", "float64")

_PLAIN, _TRANSPOSED = 0, 1
_LENGTH = struct.Struct("<q")
_HOLDERS: list[type[ModelConfig | TrainerConfig]] = [ModelConfig, TrainerConfig]


def is_parameter(head: bytes) -> bool:
    """Whether a file that starts so is a parameter file."""
    layout, width, _ = HEADER.unpack(head[: HEADER.size].ljust(HEADER.size, b"\0"))
    return layout in (_PLAIN, _TRANSPOSED) and width in (4, 8)


def read_parameter(path: Path, config: ParameterConfig | None = None) -> NDArray[Any]:
    """One parameter's values, float32 or float64: flat, or in the shape that `config` gives."""
    with file_errors("read", path), path.open("rb") as file:
        size = path.stat().st_size
        check_room(size, path)
        return take_parameter(file, size, str(path), config)


def write_parameter(array: NDArray[Any], path: Path) -> None:
    """Write one float32 or float64 array atomically."""
    check_types({path.name: array}, TYPES, "a Paddle parameter file")
    with atomic_path(path) as temporary, temporary.open("wb") as file:
        put_parameter(file, array)


def take_parameter(
    file: IO[bytes], size: int, what: str, config: ParameterConfig | None, *, last: bool = True
) -> NDArray[Any]:
    """Read a parameter from the next `size` bytes, all of which it must use if it is the `last`."""
    head = file.read(HEADER.size)
    if len(head) < HEADER.size or not is_parameter(head):
        raise FileFormatError(f"{what} does not start as a Paddle parameter does, or is cut short.")
    if config is not None and config.is_sparse:
        raise FileFormatError(f"{what} is a sparse matrix, and a pool holds only dense arrays.")
    layout, width, count = HEADER.unpack(head)
    needed, held = width * count, size - HEADER.size
    content = file.read(needed) if needed == held or (needed < held and not last) else None
    if content is None or len(content) != needed:
        raise FileFormatError(
            f"{what} should have {needed:,} bytes of values, but has {held:,}. It is "
            f"{'cut short' if needed >= held else 'damaged, or is a sparse matrix'}."
        )
    values = np.frombuffer(content, f"<f{width}")
    if config is not None:
        if config.size != count:
            raise FileFormatError(f"{what} has {count:,} values, but should have {config.size:,}.")
        values = shaped(values, config.dims or (1, count), what)
    if layout == _PLAIN:
        return values
    if config is None or len(config.dims) != 2:
        raise FileFormatError(
            f"{what} was stored transposed by MKL-DNN, and the file does not give its shape. Load "
            "it from a merged model."
        )
    return np.ascontiguousarray(values.reshape(values.shape[::-1]).T)


def put_parameter(file: IO[bytes], array: NDArray[Any]) -> None:
    """Write a header and the values in row-major order."""
    file.write(HEADER.pack(_PLAIN, array.itemsize, array.size))
    file.write(np.ascontiguousarray(array, f"<f{array.itemsize}").reshape(-1).data)


def check_one_type(arrays: Arrays, holder: str) -> None:
    """A build of Paddle reads float32 or float64, and aborts on the other."""
    check_types(arrays, TYPES, holder)
    if len(by_width := {array.itemsize: name for name, array in arrays.items()}) > 1:
        raise ArgumentError(
            f"All parameters in {holder} need one type, but {by_width[4]!r} is "
            f"float32 and {by_width[8]!r} is float64. Convert one, or save as .safetensors."
        )


def config_of(name: str, array: NDArray[Any]) -> ParameterConfig:
    """The least that says what an array is. With no dims it would stand for a row."""
    return ParameterConfig(name=name, size=array.size, dims=array.shape or (1,))


def read_merged(path: Path) -> Weights:
    """A merged model's parameters and its topology."""
    with file_errors("read", path), path.open("rb") as file:
        size = path.stat().st_size
        check_room(size, path)
        (length,) = _LENGTH.unpack(file.read(_LENGTH.size).ljust(_LENGTH.size, b"\0"))
        fits = 0 < length <= size - _LENGTH.size
        holder = parse_binary(file.read(length), path, _HOLDERS) if fits else None
        if holder is None:
            raise FileFormatError(f"{path} does not start with the whole config of a merged model.")
        model = holder.model_config if isinstance(holder, TrainerConfig) else holder
        pairs = []
        for config in model.parameters:
            what, left = f"Parameter {config.name!r} in {path}", size - file.tell()
            pairs.append((config.name, take_parameter(file, left, what, config, last=False)))
        if file.read(1):
            raise FileFormatError(f"{path} is damaged: it goes on after its last parameter.")
    return Weights(by_name(pairs, path), topology=model if model.layers else None)


def write_merged(arrays: Arrays, path: Path, topology: ModelConfig | None = None) -> None:
    """Write `topology` and its parameters. With none, the config lists the arrays and no layers."""
    check_one_type(arrays, "a merged Paddle model")
    if topology is None:
        configs = [config_of(name, array) for name, array in arrays.items()]
        topology = ModelConfig(type="nn", parameters=configs)
    else:
        _check_fit(arrays, topology, path)
        if problem := foreign_part(topology):
            raise ConfigError(
                f"Cannot save {path} for Paddle: {problem}. To keep the model for oarlock, use "
                "topology.save, and save the weights as .safetensors."
            )
    content = topology.SerializeToString(deterministic=True)
    with atomic_path(path) as temporary, temporary.open("wb") as file:
        file.write(_LENGTH.pack(len(content)) + content)
        for config in topology.parameters:
            put_parameter(file, arrays[config.name])


def parameter_file(array: NDArray[Any]) -> io.BytesIO:
    """A parameter file in memory, ready to be read."""
    file = io.BytesIO()
    put_parameter(file, array)
    file.seek(0)
    return file


def _check_fit(arrays: Arrays, topology: ModelConfig, path: Path) -> None:
    declared = {config.name: parameter_shape(config) for config in topology.parameters}
    for name in {**declared, **arrays}:
        if name not in declared:
            problem = "is not in the topology, and would be lost"
        elif name not in arrays:
            problem = "of the topology is not among the weights"
        elif not same_layout(arrays[name].shape, declared[name]):
            problem = f"has shape {arrays[name].shape}, but the topology needs {declared[name]}"
        else:
            continue
        raise ConfigError(f"Cannot save {path}: parameter {name!r} {problem}.")
