"""The shapes for which an exported graph is right."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import jax
import sympy
import torch

from oarlock.base.errors import ConfigError
from oarlock.proto.shapes import Shape

_EXAMPLES = ((24, 16), (2, 32), (5, 23))
"""Sizes to put for JAX's symbolic dimensions: for the batch, and for any other."""

_TRIED = (*range(2, 64), *(2**power + more for power in range(6, 21) for more in (0, 1)))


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

    def allow(self, shapes: Sequence[Shape], *, with_ones: bool = False) -> bool:
        """Whether the graph holds for inputs of these shapes.

        `with_ones` lets a size such as that of `x[:, 1:]` be 1, which export rules out too.
        """
        conditions = [e for e in self._conditions if not (with_ones and _rules_out_one(e))]
        pairs = list(zip(self._sizes, (n for shape in shapes for n in shape), strict=True))
        values = {size: sympy.Integer(n) for size, n in pairs if size.is_Symbol}
        return (
            all(size.xreplace(values) == n for size, n in pairs)
            # Export takes a free size to be neither 0 nor 1, and records no guard for that.
            and all(n > 1 and n <= self._ranges[size].upper for size, n in values.items())
            and (with_ones or all(n in self._ranges[size] for size, n in values.items()))
            and all(each.xreplace(values) == sympy.true for each in conditions)
        )

    def check_all(self, shapes: Sequence[Shape], subject: str) -> None:
        """Refuse symbolic shapes that also stand for sizes for which the graph does not hold.

        Each symbol in turn takes every small value, and those around each power of two.
        """
        family = _Family(shapes)
        if not family.symbols:
            return
        usual = family.example(*_EXAMPLES[0])

        def shapes_at(symbol: Any, value: int) -> list[Shape]:
            return family.at(usual | {symbol: value})

        def fails(symbol: Any, value: int) -> bool:
            return family.has(each := shapes_at(symbol, value)) and not self.allow(
                each, with_ones=True
            )

        for symbol, example in usual.items():
            test = partial(fails, symbol)
            if (first := next(filter(test, _TRIED), None)) is None:
                continue
            found = f"all inputs of the shapes {list(shapes)}"
            if first > example:
                most = bisect_left(range(first), True, example, key=test) - 1
                found = f"inputs larger than {shapes_at(symbol, most)}"
            raise ConfigError(f"{subject} does not run as one graph for {found}.")


def _rules_out_one(condition: Any) -> bool:
    form = type(condition), getattr(condition, "rhs", None)
    return form in ((sympy.Ne, 1), (sympy.Ge, 2)) and condition.lhs.is_Add


class _Family:
    """The shapes that some with symbolic dimensions stand for."""

    def __init__(self, shapes: Sequence[Shape]) -> None:
        self._shapes = shapes
        symbolic = [n for shape in shapes for n in shape if jax.export.is_symbolic_dim(n)]
        names = {"floordiv": lambda a, b: sympy.floor(a / b), "mod": sympy.Mod}
        self._parsed: dict[Any, Any] = {
            n: sympy.parse_expr(str(n), names, global_dict=_SYMPY) for n in symbolic
        }
        terms = self._parsed.values()
        self.symbols = list(
            dict.fromkeys(s for e in terms for s in sorted(e.free_symbols, key=str))
        )

    def at(self, values: Mapping[Any, int]) -> list[Shape]:
        """With these values for the symbols."""
        sizes = {n: int(each.xreplace(values)) for n, each in self._parsed.items()}
        return [tuple(sizes.get(n, n) for n in shape) for shape in self._shapes]

    def has(self, shapes: Sequence[Shape]) -> bool:
        """False if the symbols' bounds rule these out."""
        for own, given in zip(chain(*self._shapes), chain(*shapes), strict=True):
            with suppress(jax.errors.InconclusiveDimensionOperation):
                if own < given:
                    return False
        return True

    def example(self, batch: int, length: int) -> dict[Any, int]:
        """Values for the symbols: these, or lower ones where their bounds need that."""
        values = dict.fromkeys(self.symbols, 1)
        for at, symbol in enumerate(self.symbols):
            wanted = range(length + at - 1 if at else batch, 1, -1)
            values[symbol] = next((n for n in wanted if self.has(self.at(values | {symbol: n}))), 1)
        return values


def examples_of(shapes: Sequence[Shape]) -> list[list[Shape]]:
    """The shapes themselves, or if they have symbolic dimensions a few that they stand for."""
    if not (family := _Family(shapes)).symbols:
        return [list(shapes)]
    return [family.at(family.example(*each)) for each in _EXAMPLES]


# Without SymPy's other names, a dimension may be called N or S.
_SYMPY = {"Symbol": sympy.Symbol, "Integer": sympy.Integer, "max": sympy.Max, "min": sympy.Min}
