"""A model's inputs or outputs for one batch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from oarlock.base.checks import describe, whole_number
from oarlock.base.errors import ArgumentError
from oarlock.compat.paddle.swig_paddle.arrays import IVector, Matrix, index_below


class _Column(np.ndarray[Any, Any]):
    """Paddle's programs print `"%f" % sum(costs)`, a row of one number, which NumPy now refuses."""

    def __float__(self) -> float:
        return float(self.item())

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        # A subclass's reductions would otherwise give arrays with no axes.
        return array[()] if return_scalar else array.view(_Column)


@dataclass
class Slot:
    """One layer's rows. Sequences lie end to end, and both lists of starts count rows."""

    value: Matrix | None = None
    ids: IVector | None = None
    grad: Matrix | None = None
    scores: Matrix | None = None
    starts: IVector | None = None
    sub_starts: IVector | None = None
    dims: IVector | None = None
    has_beams: bool = False
    height: int | None = None
    width: int | None = None

    @property
    def count(self) -> int:
        """The number of rows."""
        if self.value is not None:
            return self.value.getHeight()
        return 0 if self.ids is None else len(self.ids)

    def as_dict(self) -> dict[str, Any]:
        """Copies as NumPy arrays, under the keys of `forwardTest`."""
        value = None if self.value is None else self.value.copyToNumpyMat()
        return {
            "value": value.view(_Column) if value is not None and value.shape[1] == 1 else value,
            "id": None if self.ids is None else self.ids.copyToNumpyArray(),
            "prob": None if self.scores is None else self.scores.copyToNumpyMat(),
        }


def _accessors(part: str, kind: type) -> tuple[Callable[..., Any], Callable[..., None]]:
    def getter(self: "Arguments", idx: int = 0) -> Any:
        return getattr(self._slot(idx), part)

    def setter(self: "Arguments", idx: int, value: Any) -> None:
        if kind is int and value is not None:
            value = whole_number(f"A frame's {part}", value, least=0)
        elif not isinstance(value, kind | None):
            raise ArgumentError(
                f"This part of a slot must be a swig_paddle.{kind.__name__}, got {describe(value)}."
            )
        setattr(self._slot(idx), part, value)

    return getter, setter


class Arguments:
    """One slot for each input layer, or for each output layer. An absent part is None."""

    def __init__(self) -> None:
        self._slots: list[Slot] = []

    @staticmethod
    def createArguments(slotNum: int) -> "Arguments":
        """With so many empty slots."""
        arguments = Arguments()
        arguments.resize(slotNum)
        return arguments

    def resize(self, slotNum: int) -> None:
        """Drop the last slots, or add empty ones."""
        more = whole_number("slotNum", slotNum, least=0) - len(self._slots)
        self._slots = self._slots[:slotNum] + [Slot() for _ in range(more)]

    def getSlotNum(self) -> int:
        """The number of slots."""
        return len(self._slots)

    def getBatchSize(self, idx: int = 0) -> int:
        """The number of rows in a slot. For sequences, that is their steps."""
        return self._slot(idx).count

    def sum(self) -> float:
        """The sum of all slots' values."""
        values = (slot.value for slot in self._slots if slot.value is not None)
        return float(sum(each.copyToNumpyMat().sum(dtype=np.float64) for each in values))

    getSlotValue, setSlotValue = _accessors("value", Matrix)
    getSlotIds, setSlotIds = _accessors("ids", IVector)
    getSlotGrad, setSlotGrad = _accessors("grad", Matrix)
    getSlotIn, setSlotIn = _accessors("scores", Matrix)
    getSlotSequenceStartPositions, setSlotSequenceStartPositions = _accessors("starts", IVector)
    getSlotSubSequenceStartPositions, setSlotSubSequenceStartPositions = _accessors(
        "sub_starts", IVector
    )
    getSlotSequenceDim, setSlotSequenceDim = _accessors("dims", IVector)
    getSlotFrameHeight, setSlotFrameHeight = _accessors("height", int)
    getSlotFrameWidth, setSlotFrameWidth = _accessors("width", int)

    def _slot(self, idx: int) -> Slot:
        return self._slots[index_below(idx, len(self._slots), "slot")]


def slots_of(arguments: object, name: str) -> list[Slot]:
    """The list of slots itself, or a refusal of the argument `name`."""
    if not isinstance(arguments, Arguments):
        raise ArgumentError(
            f"{name} must be Arguments, from Arguments.createArguments or a DataProviderConverter, "
            f"got {describe(arguments)}."
        )
    return arguments._slots
