"""A traced function as a flat list of operations, to ask how its result comes about."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

_CALLS = {
    **dict.fromkeys(("jit", "remat2"), "jaxpr"),
    **dict.fromkeys(("custom_jvp_call", "custom_vjp_call"), "call_jaxpr"),
}
PRODUCTS = ("dot_general", "conv_general_dilated")


class Operation(NamedTuple):
    """One primitive of JAX. Its inputs and outputs are the numbers of arrays."""

    primitive: Any
    settings: dict[str, Any]
    inputs: list[int]
    outputs: list[int]


class Program:
    """What a result of `jax.make_jaxpr` does, with its inner calls inlined.

    Attributes:
        operations: In running order. Arrays 0, 1, ... are the function's arguments.
        constants: The arrays that it closes over, and its literals, by number.
        result: The number of the first array that it returns.
        has_effects: Whether running it again would repeat something, such as a print.
    """

    def __init__(self, traced: Any) -> None:
        count = len(_opened(traced).invars)
        self.operations: list[Operation] = []
        self.constants: dict[int, Any] = {}
        self.has_effects = bool(traced.effects)
        self._numbers = itertools.count(count)
        self.result = self._inline(traced, range(count))[0]
        self._makers = {number: each for each in self.operations for number in each.outputs}

    def softmax_of(self, operation: Operation) -> tuple[int, tuple[int, ...]] | None:
        """The scores and the axes, if `operation` is the division that ends a softmax."""
        if operation.primitive.name != "div":
            return None
        powers, total = map(self._makers.get, operation.inputs)
        while total and total.primitive.name in ("broadcast_in_dim", "reshape"):
            total = self._makers.get(total.inputs[0])
        if not (powers and total and total.inputs == powers.outputs):
            return None
        found = (powers.primitive.name, total.primitive.name) == ("exp", "reduce_sum")
        return (powers.inputs[0], total.settings["axes"]) if found else None

    def _inline(self, traced: Any, arguments: Sequence[int]) -> list[int]:
        jaxpr = _opened(traced)
        known = dict(zip(jaxpr.invars, arguments, strict=True))
        constants = map(self._constant, getattr(traced, "consts", ()))
        known.update(zip(jaxpr.constvars, constants, strict=True))

        def numbers(variables: Sequence[Any]) -> list[int]:
            return [self._constant(v.val) if hasattr(v, "val") else known[v] for v in variables]

        for equation in jaxpr.eqns:
            inputs = numbers(equation.invars)
            if setting := _CALLS.get(equation.primitive.name):
                outputs = self._inline(equation.params[setting], inputs)
            else:
                outputs = [next(self._numbers) for _ in equation.outvars]
                self.operations.append(
                    Operation(equation.primitive, equation.params, inputs, outputs)
                )
            known.update(zip(equation.outvars, outputs, strict=True))
        return numbers(jaxpr.outvars)

    def _constant(self, value: Any) -> int:
        self.constants[number := next(self._numbers)] = value
        return number


def _opened(traced: Any) -> Any:
    """Older versions of JAX wrap a jaxpr that has constants."""
    return getattr(traced, "jaxpr", traced)
