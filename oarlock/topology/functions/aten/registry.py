"""The tables that say how each of PyTorch's operators is computed with JAX.

An operator is a plain function with the arguments of its ATen schema, under the same names and with
the same defaults. Tensors are JAX arrays, dtypes are NumPy's, and sizes are ints or JAX's symbolic
dimensions. It ignores devices, layouts and memory formats, and gives several results as a tuple.
The caller casts each result to the dtype that the graph records.
"""

from collections.abc import Callable
from typing import Any, TypeVar

Operator = Callable[..., Any]
_F = TypeVar("_F", bound=Operator)

OPERATORS: dict[str, Operator] = {}
"""By the name of an overload, such as "aten.add.Tensor"."""

RANDOM: set[str] = set()
"""The operators that also take the keyword `key`, a JAX random key."""

KEPT_WHOLE: set[str] = set()
"""The operators to leave out of torch's decompositions, where it has one."""

REFUSED: dict[str, str] = {}
"""Why an operator cannot be computed, as a clause: "the shape of its result depends on ..."."""


def operator(*names: str, random: bool = False, whole: bool = False) -> Callable[[_F], _F]:
    """Register a function as overloads such as "add.Tensor", or "relu" for "relu.default"."""

    def register(function: _F) -> _F:
        for name in map(_qualified, names):
            OPERATORS[name] = function
            if random:
                RANDOM.add(name)
            if whole:
                KEPT_WHOLE.add(name)
        return function

    return register


def refuse(reason: str, *names: str) -> None:
    """Record why the overloads `names` have no function."""
    REFUSED.update(dict.fromkeys(map(_qualified, names), reason))


def _qualified(name: str) -> str:
    return f"aten.{name}" if "." in name else f"aten.{name}.default"
