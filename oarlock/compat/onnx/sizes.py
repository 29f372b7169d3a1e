"""Finding how free a model's batch size and lengths can be."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction

from oarlock.compat.onnx.tracing import SHORTEST, Sizes, Traced
from oarlock.topology.compiler.vertex import Vertex
from oarlock.topology.functions.function import PROBED_ROWS
from oarlock.topology.functions.kinds import WholeModel
from oarlock.topology.kinds.array.axes import ConcatAxis, Reshape, SliceAxis
from oarlock.topology.kinds.data import Data

_MOST_GUESSES = 3


def ways(vertices: Mapping[str, Vertex], most: int | None, check: bool) -> Iterator[Sizes]:
    """The sizes to trace some layers on, from the least padding to the most."""
    kinds = [vertex.kind for vertex in vertices.values()]
    sequences = sum(isinstance(kind, Data) and bool(kind.output.steps) for kind in kinds)
    sizes = Sizes(_parts(vertices), most=most if sequences else None)
    if not sequences:
        yield sizes
        return
    # Only the check can tell that a function's results do not depend on its padding.
    if check or not any(isinstance(kind, WholeModel) for kind in kinds):
        if sequences > 1:
            yield sizes
        yield replace(sizes, shared=True)
    if not (most or 0) % SHORTEST:
        yield replace(sizes, shared=True, rounded=True)
    if most:
        yield replace(sizes, shared=True, fixed=True)


def plain(sizes: Sizes, length: int) -> Sizes:
    """With no symbols."""
    return replace(sizes, rows=PROBED_ROWS, shared=True, rounded=False, fixed=True, most=length)


def bounded(trace: Callable[[Sizes], Traced], sizes: Sizes, limit: int | None) -> Traced:
    """The trace on `sizes`, or else on lengths up to where the model itself ends.

    A model that cuts a table of positions to the length must know that the table is enough. Its
    error then has the table's height. Whichever number is tried, a trace that succeeds holds for
    every length up to it. `limit` is the most steps that `infer` takes, where that is declared.
    """

    def ends_at(most: int) -> bool:
        if limit:
            return most >= limit
        try:
            trace(plain(sizes, most + 1))
        except Exception:
            return True
        return False

    try:
        return trace(sizes)
    except Exception as error:
        numbers = map(int, re.findall(r"\b[0-9]+\b", str(error).partition("\n")[0]))
        guesses = sorted({each for each in numbers if SHORTEST <= each < 2**31}, reverse=True)
        for most in [] if sizes.most else [*filter(None, [limit]), *guesses[:_MOST_GUESSES]]:
            with suppress(Exception):
                if (found := trace(replace(sizes, most=most))) and ends_at(most):
                    return found
        raise


def _parts(vertices: Mapping[str, Vertex]) -> int:
    """What the batch size must be a multiple of, for the layers that cut that axis."""
    rows: dict[str, Fraction] = {}
    parts = 1
    for name, vertex in vertices.items():
        kind, given = vertex.kind, [rows[source] for source, _ in vertex.sources]
        rows[name] = given[0] if given else Fraction(1)
        if isinstance(kind, Reshape):
            rows[name] *= Fraction(kind.inputs[0].size, kind.output.size)
        elif isinstance(kind, SliceAxis) and not kind.axis:
            parts = math.lcm(parts, (given[0] / kind.parts).denominator)
            rows[name] *= Fraction(kind.settings.stop - kind.settings.start, kind.parts)
        elif isinstance(kind, ConcatAxis) and not kind.axis:
            rows[name] = sum(given, Fraction())
        parts = math.lcm(parts, rows[name].denominator)
    return parts
