"""A parameter of a GradientMachine, and all of them as a pool."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock import proto
from oarlock.base.errors import UnknownNameError, choices
from oarlock.base.files import PathLike, as_path
from oarlock.compat.paddle.swig_paddle.arrays import Vector, index_below
from oarlock.compat.paddle.swig_paddle.configs import ParameterConfig
from oarlock.compat.paddle.updates.buffers import NUM_PARAMETER_TYPES
from oarlock.compat.paddle.updates.rules import GRADIENT, VALUE
from oarlock.parameters import IParameterPool, ParameterFlag
from oarlock.parameters.formats.paddle import read_parameter, write_parameter
from oarlock.proto.shapes import parameter_shape


class Parameter:
    """Flat buffers on the host, each of which stays at its address for the machine's life."""

    def __init__(self, config: proto.ParameterConfig, id: int, types: Iterable[int]) -> None:
        self._config = config
        self._id = id
        self._shape = parameter_shape(config)
        self._buffers: dict[int, NDArray[np.float32]] = {}
        # For a table: the rows that backward passes have read since the last update.
        self._rows_read: NDArray[np.bool] | None = None
        self._allocate([VALUE] if config.is_static else [VALUE, *types])

    def getName(self) -> str:
        """Its name."""
        return self._config.name

    def getID(self) -> int:
        """Its place among the config's parameters."""
        return self._id

    def getSize(self) -> int:
        """The number of its values."""
        return self._config.size

    __len__ = getSize

    def getConfig(self) -> ParameterConfig:
        """Its attributes."""
        return ParameterConfig(self._config)

    def getBuf(self, type: int) -> Vector | None:
        """A live buffer, such as PARAMETER_VALUE, or None if it has none of that type."""
        array = self._buffers.get(index_below(type, NUM_PARAMETER_TYPES, "buffer type"))
        return None if array is None else Vector(array, self.getName())

    def getBufs(self) -> Iterator[Vector | None]:
        """`getBuf` of every type, in order."""
        return map(self.getBuf, range(NUM_PARAMETER_TYPES))

    def setValueUpdated(self) -> None:
        """Nothing need be done: every pass reads the buffer as it is."""

    def save(self, filename: PathLike) -> bool:
        """Write the value as Paddle's parameter file. It returns True, or raises."""
        write_parameter(self._buffers[VALUE], as_path(filename))
        return True

    def load(self, filename: PathLike) -> bool:
        """Read the value from such a file. It returns True, or raises and changes nothing."""
        self._buffers[VALUE][:] = read_parameter(as_path(filename), self._config).ravel()
        return True

    def _allocate(self, types: Iterable[int]) -> None:
        for type in set(types) - self._buffers.keys():
            self._buffers[type] = np.zeros(self._config.size, np.float32)

    def _shaped(self) -> dict[int, NDArray[np.float32]]:
        return {type: array.reshape(self._shape) for type, array in self._buffers.items()}

    def _note_rows(self, rows: NDArray[Any]) -> None:
        if self._rows_read is None:
            self._rows_read = np.zeros(self._shape[0], bool)
        self._rows_read[rows] = True

    def _clear_gradient(self) -> None:
        self._buffers[GRADIENT].fill(0)
        if self._rows_read is not None:
            self._rows_read.fill(False)

    def __repr__(self) -> str:
        return f"<Parameter {self.getName()} {self._shape}>"


class ValuePool(IParameterPool):
    """The value buffers, in the shapes of their configs."""

    def __init__(self, parameters: Iterable[Parameter]) -> None:
        self.arrays = {each.getName(): each._shaped()[VALUE] for each in parameters}

    def get_parameter(
        self, name: str, flag: ParameterFlag = ParameterFlag.READ_WRITE
    ) -> NDArray[Any]:
        if name not in self.arrays:
            raise UnknownNameError(f"There is no parameter {name!r}. {choices(name, self.arrays)}")
        return self.arrays[name]

    def get_names(self) -> list[str]:
        return list(self.arrays)
