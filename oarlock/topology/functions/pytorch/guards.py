"""The shapes for which an exported graph is right."""

from collections.abc import Sequence
from typing import Any

import jax
import sympy
import torch

from oarlock.proto.shapes import Shape

_EXAMPLES = ((24, 16), (2, 32), (5, 23))
"""Sizes to put for JAX's symbolic dimensions: for the batch, and for any other."""


class Guards:
    """What export assumed of the sizes of a graph's inputs."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        """`inputs` are the fake tensors that it was traced on."""
        self._sizes = [size for each in inputs for size in each.shape]
        free = [size.node for size in self._sizes if isinstance(size, torch.SymInt)]
        self._conditions: list[Any] = []
        self._ranges: dict[Any, Any] = {}
        if free:
            known = free[0].shape_env
            self._conditions = [known.replace(each.expr) for each in known.guards]
            self._ranges = known.var_to_range
        self._sizes = [
            sympy.sympify(getattr(getattr(n, "node", n), "expr", n)) for n in self._sizes
        ]

    def allow(self, shapes: Sequence[Shape]) -> bool:
        """Whether the graph holds for inputs of these shapes."""
        pairs = list(zip(self._sizes, (n for shape in shapes for n in shape), strict=True))
        values = {size: sympy.Integer(n) for size, n in pairs if size.is_Symbol}
        return (
            all(size.xreplace(values) == n for size, n in pairs)
            # Export takes a free size to be neither 0 nor 1, and records no guard for that.
            and all(n > 1 and n in self._ranges[size] for size, n in values.items())
            and all(each.xreplace(values) == sympy.true for each in self._conditions)
        )


def examples_of(shapes: Sequence[Shape]) -> list[list[Shape]]:
    """The shapes themselves, or if they have symbolic dimensions a few that they stand for."""
    symbolic = [n for shape in shapes for n in shape if jax.export.is_symbolic_dim(n)]
    if not symbolic:
        return [list(shapes)]
    names = {"floordiv": lambda a, b: sympy.floor(a / b), "mod": sympy.Mod}
    parsed = {n: sympy.parse_expr(str(n), names, global_dict=_SYMPY) for n in symbolic}
    symbols = list(
        dict.fromkeys(s for n in symbolic for s in sorted(parsed[n].free_symbols, key=str))
    )
    examples = []
    for batch, length in _EXAMPLES:
        values = {each: length + at - 1 if at else batch for at, each in enumerate(symbols)}
        sizes = {n: int(each.subs(values)) for n, each in parsed.items()}
        examples.append([tuple(sizes.get(n, n) for n in shape) for shape in shapes])
    return examples


# Without SymPy's other names, a dimension may be called N or S.
_SYMPY = {"Symbol": sympy.Symbol, "Integer": sympy.Integer, "max": sympy.Max, "min": sympy.Min}
