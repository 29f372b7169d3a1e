"""Running on NumPy: the arrays that an equation gets there, and the replay of a tape."""

from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np

from oarlock.trainer.rules.equations.tape import Call, Outside, Ref

IN_PLACE_UFUNCS: dict[str, np.ufunc] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


class HostArray(np.ndarray[Any, np.dtype[Any]]):
    """An ndarray that is really edited by `value -= x`, also where `x` is a JAX array.

    A plain one lets JAX compute a new array instead, so the update would silently be lost.
    """

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        if array is self:
            return self
        return array[()] if return_scalar or not array.ndim else array.view(np.ndarray)


def _in_place(ufunc: np.ufunc) -> Callable[[HostArray, Any], HostArray]:
    def method(self: HostArray, other: Any) -> HostArray:
        ufunc(self, other, out=self)
        return self

    return method


for _name, _ufunc in IN_PLACE_UFUNCS.items():
    setattr(HostArray, f"__i{_name}__", _in_place(_ufunc))


class HostArguments:
    """The arrays that an equation gets on the host: value, gradient and state, by parameter.

    As in a loop over NumPy arrays, the value and the state are the same objects at every batch, so
    that an equation may keep them or their `id`. Each gradient is a new array.
    """

    def __init__(self) -> None:
        self._arrays: dict[int, list[Any]] = {}

    def load(self, at: int, sources: Sequence[Any], kind: type = HostArray) -> list[Any]:
        """The arrays of the parameter at this position, filled from `sources`."""
        arrays = self._arrays.setdefault(at, [None] * len(sources))
        for slot, source in enumerate(sources):
            old: Any = arrays[slot]
            usable = type(arrays[slot]) is kind and (old.shape, old.dtype) == (
                source.shape,
                source.dtype,
            )
            if slot == 1 or not usable or not old.flags.writeable:
                arrays[slot] = host_copy(source).view(kind)
            else:
                old[...] = source
        return arrays

    def replace(self, at: int, arrays: list[Any]) -> None:
        """Go on with these, since the equation returned some in place of those that it got."""
        self._arrays[at] = arrays


def host_copy(array: Any, dtype: Any = None) -> HostArray:
    """A copy for an equation to edit."""
    return np.array(array, dtype, order="C").view(HostArray)


def result_slots(count: int) -> list[int]:
    """Which arguments the first `count` results are for: the value, and then the state."""
    return [0, *range(2, count + 1)][:count]


class Replay:
    """The arrays of a tape's slots, computed with NumPy as the tape grows."""

    def __init__(self, arguments: Sequence[Any], numbers: list[Any], arrays: list[Any]) -> None:
        self.slots = list(arguments)
        self._arguments = len(arguments)
        self._outside = {False: numbers, True: arrays}
        self._used = {False: 0, True: 0}

    def catch_up(self, calls: Sequence[Call], live: Container[int]) -> None:
        """Run those of `calls` that have not run yet.

        Only the arguments and the slots in `live` are kept past their last use, so this takes about
        the memory that the equation would take on plain arrays.
        """
        pending = calls[len(self.slots) - self._arguments :]
        last_use = {each.slot: at for at, call in enumerate(pending) for each in call.refs}
        for at, call in enumerate(pending):
            for slot in range(self._arguments, len(self.slots)):
                if last_use.get(slot, -1) < at and slot not in live:
                    self.slots[slot] = None
            self.slots.append(self._run(call))

    def _run(self, call: Call) -> Any:
        args, kwargs = call.bind(self._resolve)
        if call.out is not None:
            kwargs["out"] = self.slots[call.out.slot]
        # The equation may have silenced these with an np.errstate block that it has since left.
        with np.errstate(all="ignore"):
            return call.operation.numpy(*args, **kwargs)

    def _resolve(self, arg: Ref | Outside) -> Any:
        if isinstance(arg, Ref):
            return self.slots[arg.slot]
        self._used[arg.is_array] += 1
        return self._outside[arg.is_array][self._used[arg.is_array] - 1]
