"""Working out a pure equation's numbers for any step, without calling it again.

The equation is called once more, with a stand-in for `step` that notes the arithmetic done on it
and the outcome of each comparison. Doing that arithmetic again on another step, with the same
operations on the same types, gives exactly the numbers that a call would. Whatever could hide a
dependence on the step gives up, and the equation is then recorded at every batch.
"""

import builtins
import dis
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from oarlock.trainer.rules.base import Update
from oarlock.trainer.rules.equations import operations
from oarlock.trainer.rules.equations.proxy import Proxy
from oarlock.trainer.rules.equations.purity import unbound
from oarlock.trainer.rules.equations.recording import NUMBERS, Recording, is_normal
from oarlock.trainer.rules.equations.tape import Node

_TRUTHS = (bool, np.bool)


class Formula:
    """The arithmetic of one call. Slot 0 holds the step.

    Attributes:
        step: The stand-in to call the equation with.
        plan: That of the call, once it is known to be what the real step gave.
    """

    plan: Update

    def __init__(self, step: int) -> None:
        self.step = _Number(self, 0, step)
        self._values: list[Any] = [step]
        self._slots: dict[Any, int] = {}
        self._lines: list[tuple[int, Callable[..., Any], tuple[int, ...]]] = []
        self._places: dict[int, list[int]] = {}
        self._spoiled = False

    def give_up(self) -> NoReturn:
        """NumPy swallows some exceptions, so this is also remembered."""
        self._spoiled = True
        raise TypeError("This use of the step cannot be followed.")

    def apply(self, function: Callable[..., Any], *args: Any) -> Any:
        """A stand-in for a number, or the real outcome of a test."""
        if not all(map(_is_number, args)):
            self.give_up()
        slots = tuple(each.slot if type(each) is _Number else self._constant(each) for each in args)
        if (slot := self._slots.get((function, slots))) is None:
            self._values.append(function(*(self._values[each] for each in slots)))
            slot = self._slots[function, slots] = len(self._values) - 1
            self._lines.append((slot, function, slots))
        value = self._values[slot]
        if type(value) in _TRUTHS:
            return value
        return _Number(self, slot, value) if type(value) in NUMBERS else self.give_up()

    def _constant(self, value: Any) -> int:
        slot = self._slots.setdefault((type(value), repr(value)), len(self._values))
        if slot == len(self._values):
            self._values.append(value)
        return slot

    def accept(self, recordings: Sequence["StepRecording"], plan: Update) -> bool:
        """Whether other steps' plans follow from this one, which `recordings` gave."""
        start, self.plan = 0, plan
        for recording in recordings:
            for at, slot in recording.places.items():
                self._places.setdefault(slot, []).append(start + at)
            start += len(recording.numbers)
        return not self._spoiled

    def at(self, step: int) -> Update | None:
        """The plan of that step, or None if a call might take another course or raise."""
        first, values = self._values, [step, *self._values[1:]]
        try:
            with np.errstate(all="raise", under="ignore"):
                for slot, function, slots in self._lines:
                    values[slot] = value = function(*[values[each] for each in slots])
                    kind = type(value)
                    if kind is not type(first[slot]) or (kind in _TRUTHS and value != first[slot]):
                        return None
            numbers = list(self.plan.numbers)
            for slot, places in self._places.items():
                if not is_normal(number := float(values[slot])):
                    return None
                for at in places:
                    numbers[at] = number
        except (ArithmeticError, ValueError, TypeError):
            return None
        return Update(self.plan.function, tuple(numbers))


class _Number:
    """A number that depends on the step. It is no int, so that C code cannot read it unseen."""

    __slots__ = ("formula", "slot", "value")

    def __init__(self, formula: Formula, slot: int, value: Any) -> None:
        self.formula, self.slot, self.value = formula, slot, value

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if any(type(each) is Proxy for each in (*args, *kwargs.get("out", ()))):
            return NotImplemented
        # `np.float64(x) ** step` arrives here too, but would have been done by other code.
        inexact = ufunc in (np.power, np.floor_divide, np.remainder)
        if method != "__call__" or kwargs or (inexact and isinstance(args[0], np.generic)):
            self.formula.give_up()
        return self.formula.apply(ufunc, *args)


def _is_number(value: Any) -> bool:
    return type(value) in NUMBERS or type(value) in (_Number, *_TRUTHS)


def _method(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: _Number, *other: Any) -> Any:
        if other and type(other[0]) is Proxy:
            return NotImplemented
        return self.formula.apply(function, *((*other, self) if reflected else (self, *other)))

    return method


def _add_methods() -> None:
    methods = {"__bool__": _method(bool), "__round__": _method(round)}
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
        methods[f"__{name}__"] = _method(getattr(operator, name))
        methods[f"__r{name}__"] = _method(getattr(operator, name), reflected=True)
    for name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs"):
        methods[f"__{name}__"] = _method(getattr(operator, name))
    for name in ("array", "float", "int", "index", "complex", "hash", "repr", "format", "getattr"):
        methods[f"__{name}__"] = _refusal
    for name, method in methods.items():
        setattr(_Number, name, method)


def _refusal(self: _Number, *args: Any, **kwargs: Any) -> NoReturn:
    # Libraries probe for their protocols, and go on without them.
    if args and isinstance(args[0], str) and args[0].startswith("__"):
        raise AttributeError(args[0])
    self.formula.give_up()


_add_methods()


class StepRecording(Recording):
    """A recording that cannot go to the host.

    Attributes:
        places: The formula's slot for each of `numbers` that depends on the step.
    """

    def __init__(self, start: Node) -> None:
        super().__init__(start, fetch=None)
        self.places: dict[int, int] = {}

    def record(self, operation: operations.Operation, args: Sequence[Any], *more: Any) -> Any:
        # Some exponents become part of the tape.
        if operation is operations.POWER and type(args[1]) is _Number:
            args[1].formula.give_up()
        return super().record(operation, args, *more)

    def _operand(self, arg: Any, numbers: list[Any]) -> Any:
        if type(arg) is _Number:
            self.places[len(self.numbers) + len(numbers)] = arg.slot
            arg = arg.value
        return super()._operand(arg, numbers)

    def finish(self, results: list[Any]) -> None:
        super().finish(results)
        # Whether two masks are the same one is decided by the numbers that they were made with.
        if self.places and any(call.mask is not None for call in self.node.calls()):
            raise TypeError("A mask may depend on the step.")


def with_followed_math(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of a pure equation, in which `float`, `int` and `math` take the stand-in."""
    if type(function) is partial:
        return partial(with_followed_math(function.func), *function.args, **function.keywords)
    plain, receiver = unbound(function)
    code, scope = plain.__code__, dict(plain.__globals__)
    if any(each.opname == "IS_OP" for each in dis.get_instructions(code)):
        raise TypeError("`is` would tell the stand-in from the step.")
    for name in code.co_names:
        value = scope.get(name, vars(builtins).get(name))
        if value is math:
            scope[name] = SimpleNamespace(**{n: _followed(each) for n, each in vars(math).items()})
        elif value is not None:
            scope[name] = _followed(value)
    copy = FunctionType(code, scope, None, plain.__defaults__, plain.__closure__)
    copy.__kwdefaults__ = plain.__kwdefaults__
    return copy if plain is function else MethodType(copy, receiver)


def _followed(value: Any) -> Any:
    if not any(value is each for each in (float, int, *filter(callable, vars(math).values()))):
        return value

    def call(*args: Any) -> Any:
        number = next((each for each in args if type(each) is _Number), None)
        return value(*args) if number is None else number.formula.apply(value, *args)

    return call
