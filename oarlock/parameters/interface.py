"""What the trainer needs of any pool."""

from abc import ABC, abstractmethod
from enum import IntFlag
from typing import Any

from numpy.typing import NDArray


class ParameterFlag(IntFlag):
    """What the caller of `get_parameter` means to do with the array."""

    READ_ONLY = 1
    WRITE_ONLY = 2
    READ_WRITE = 3


class IParameterPool(ABC):
    """Named weights. Implement these two methods to train weights that you keep yourself."""

    @abstractmethod
    def get_parameter(
        self, name: str, flag: ParameterFlag = ParameterFlag.READ_WRITE
    ) -> NDArray[Any]:
        """The values of a parameter. With a write flag, edits in place change the parameter."""

    @abstractmethod
    def get_names(self) -> list[str]:
        """The names of all parameters."""
