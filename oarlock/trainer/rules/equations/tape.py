"""Tapes: what an equation did, without the numbers that it used.

All tapes for one shape form a tree of `Node`s, so that recording a known tape again costs one
look-up an operation.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from oarlock.proto.shapes import Shape
from oarlock.trainer.rules.equations.operations import Operation


@dataclass(frozen=True, eq=False)
class Ref:
    """The array in a slot. The equation's arguments come first, then each operation's result."""

    slot: int


@cache
def ref(slot: int) -> Ref:
    """The one Ref of a slot, so that Refs compare by identity."""
    return Ref(slot)


@dataclass(frozen=True, eq=False)
class Outside:
    """The next of the numbers, or of the arrays, that the equation brought from outside."""

    is_array: bool
    description: object = None


@cache
def outside_number(kind: type) -> Outside:
    """A number's place. Its type decides the type of the result."""
    return Outside(False, kind)


@cache
def outside_array(shape: Shape, dtype: np.dtype[Any], strides: tuple[int, ...]) -> Outside:
    """An array's place. Its memory order decides that of results, and so which are views."""
    return Outside(True, (shape, dtype, strides))


@cache
def real_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The precision that a parameter of this dtype is computed in: float32 for complex64."""
    return np.finfo(dtype).dtype


class Index(NamedTuple):
    """An index in hashable form. A slice is a triple, and a list of positions a 1-tuple."""

    parts: tuple[Any, ...]

    def build(self) -> tuple[Any, ...]:
        """The index itself."""
        return tuple(
            part if type(part) is not tuple else slice(*part) if len(part) == 3 else np.array(*part)
            for part in self.parts
        )


class Call(NamedTuple):
    """An operation with its arguments. `mask` says which mask its selections were made with."""

    operation: Operation
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...] = ()
    out: Ref | None = None
    mask: int | None = None

    @property
    def target(self) -> Ref | None:
        """The array that the call changes."""
        return self.args[0] if self.operation.writes else self.out

    @property
    def refs(self) -> list[Ref]:
        """The arrays that it uses, with `out` last."""
        arguments = (*self.args, *(arg for _, arg in self.kwargs), self.out)
        return [arg for arg in arguments if isinstance(arg, Ref)]

    def bind(self, resolve: Callable[[Ref | Outside], Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments, with each Ref and Outside resolved in the order of recording."""

        def one(arg: Any) -> Any:
            if isinstance(arg, Ref | Outside):
                return resolve(arg)
            return arg.build() if isinstance(arg, Index) else arg

        return [one(arg) for arg in self.args], {name: one(arg) for name, arg in self.kwargs}


@dataclass(frozen=True)
class Info:
    """What is known of the array in a slot.

    Attributes:
        root: The slot that owns its memory. That is another slot for a view.
        type: ndarray, or the type of a NumPy scalar or a JAX array, which cannot be edited.
        mask: For a selection `x[mask]`, which mask. `shape` is then that of `x`.
    """

    shape: Shape
    dtype: np.dtype[Any]
    root: int
    type: type = np.ndarray
    mask: int | None = None


class Step(NamedTuple):
    """A call with as much of its result's Info as the compiled code depends on."""

    call: Call
    kind: str
    is_view: bool


@dataclass(frozen=True)
class Tape:
    """A finished tape. Equal tapes share their compiled code.

    Attributes:
        written: The slots that own the memory which it changed.
        dtype: The parameter's.
    """

    steps: tuple[Step, ...]
    written: frozenset[int]
    dtype: np.dtype[Any]
    _hash: int = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_hash", hash(self.steps))

    def __hash__(self) -> int:
        return self._hash


@dataclass(eq=False)
class Node:
    """A tape so far. `infos` has one entry for each slot, and so starts with the arguments."""

    infos: tuple[Info, ...]
    call: Call | None = None
    parent: "Node | None" = None
    children: dict[tuple[Any, ...], "Node"] = field(default_factory=dict)
    _tape: Tape | None = None

    @property
    def dtype(self) -> np.dtype[Any]:
        """That of the parameter, which is the first argument."""
        return self.infos[0].dtype

    def calls(self) -> list[Call]:
        """Every call from the start."""
        return [call for call, _ in self._history()][::-1]

    def tape(self) -> Tape:
        """The tape that ends here.

        The compiled step has all numbers in the parameter's precision, so a rate that changes from
        an int to a float or to a np.float64 still gives an equal tape.
        """
        if self._tape is None:
            steps = [
                Step(_without_number_types(call), info.dtype.kind, info.root != slot)
                for call, slot in self._history()
                for info in [self.infos[slot]]
            ]
            targets = (step.call.target for step in steps)
            written = frozenset(self.infos[each.slot].root for each in targets if each)
            self._tape = Tape(tuple(reversed(steps)), written, self.dtype)
        return self._tape

    def _history(self) -> Iterator[tuple[Call, int]]:
        node = self
        while node.call is not None and node.parent is not None:
            yield node.call, len(node.infos) - 1
            node = node.parent


def _without_number_types(call: Call) -> Call:
    def plain(arg: Any) -> Any:
        return outside_number(float) if isinstance(arg, Outside) and not arg.is_array else arg

    kwargs = tuple((name, plain(arg)) for name, arg in call.kwargs)
    return call._replace(args=tuple(map(plain, call.args)), kwargs=kwargs)
