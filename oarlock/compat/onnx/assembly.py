"""The whole graph of a traced model: its inputs fitted to the trace, the trace, and its outputs."""

from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from oarlock.base.errors import ConfigError
from oarlock.compat.onnx import rules, tables  # noqa: F401
from oarlock.compat.onnx.builder import (
    BOOL,
    FLOAT32,
    INT32,
    INT64,
    Body,
    DType,
    Tensor,
    held_as,
    is_static,
)
from oarlock.compat.onnx.lowering import Lowering
from oarlock.compat.onnx.tracing import SHORTEST, Sizes, Traced, fed_dtype
from oarlock.topology.compiler.graph import Graph
from oarlock.topology.compiler.values import Steps
from oarlock.topology.kinds.data import Data


class Assembled(NamedTuple):
    """A graph, whose inputs and outputs have text or None for the lengths that are free.

    Attributes:
        has_halves: JAX computes some of it in half precision, where the graph has float32.
    """

    body: Body
    has_halves: bool


def mask_of(name: str) -> str:
    """What the mask of a sequence is called."""
    return f"{name}_mask"


def assembled(
    graph: Graph, outputs: Sequence[str], weights: Mapping[str, NDArray[Any]], trace: Traced
) -> Assembled:
    """Operations that have no translation are in it as nodes of the type REFUSED."""
    inputs = {name: data for name, data in graph.inputs.items() if name in trace.arguments[1]}
    sizes, masked = trace.sizes, [*trace.arguments[2], *trace.results[1]]
    if taken := [name for name in masked if mask_of(name) in (*inputs, *outputs)]:
        raise ConfigError(
            f"In an ONNX file, the mask of the sequence {taken[0]!r} is {mask_of(taken[0])!r}, "
            "which is also the name of a layer. Rename one of them."
        )
    columns = [name for data in inputs.values() for name in tables.input_names(data)]
    if taken := [name for name in columns if [*columns, *outputs].count(name) > 1]:
        raise ConfigError(f"An ONNX file would have two values named {taken[0]!r}. Rename one.")
    b = Lowering([*inputs, *columns, *outputs, *map(mask_of, masked)])
    stored = {name: b.stored(array, name) for name, array in weights.items()}
    fields, masks = _declared(b, inputs)
    count = b.op("Shape", next(iter(fields.values())), end=1)
    b.symbols["batch"] = b.op("Div", count, sizes.parts) if sizes.parts > 1 else count
    met = _fit_lengths(b, sizes, sizes.symbols(inputs), fields, masks)
    if sizes.parts > 1:
        text = f"the batch size must be a multiple of {sizes.parts}"
        met[text] = b.op("Equal", b.op("Mod", count, sizes.parts), 0)

    given: tuple[dict[str, Tensor], dict[str, Tensor]] = {}, {}
    for name, data in inputs.items():
        b.scope, x = name, _converted(b, fields[name], data)
        if name in masks:
            lengths = [b.vector([each]) for each in trace.arguments[2][name].shape[1:]]
            x, given[1][name] = _resized(b, x, lengths), _resized(b, masks[name], lengths)
        given[0][name] = x
    b.scope, arguments = "", jax.tree.leaves((stored, *given))
    for tensor, aval in zip(arguments, jax.tree.leaves(trace.arguments), strict=True):
        tensor.shape = aval.shape
    results = b.run(trace.jaxpr, arguments)
    values, value_masks, conditions = jax.tree.unflatten(jax.tree.structure(trace.results), results)

    zeros = [_assertion(b, text, holds) for text, holds in [*met.items(), *conditions.items()]]
    for name in outputs:
        b.scope, steps = name, graph.vertices[name].kind.output.steps
        shape = [n if is_static(n) else {trace.batch: "batch"}.get(n) for n in values[name].shape]
        shape[1 : 1 + len(steps)] = [
            _axis_name(graph, name, each, at) for at, each in enumerate(steps)
        ]
        # An output that has an input's steps also has its padding.
        lengths = [
            b.op("Shape", masks[each.field], start=each.level + 1, end=each.level + 2)
            if each.field in masks
            else b.vector([values[name].shape[at]])
            for at, each in enumerate(steps, 1)
        ]
        y = b.cast(values[name], INT64) if values[name].dtype == INT32 else values[name]
        _add_output(b, name, _resized(b, y, lengths), shape, zeros)
        if steps:
            mask = _resized(b, value_masks[name], lengths)
            _add_output(b, mask_of(name), mask, shape[: 1 + len(steps)], zeros)
    for name in outputs:
        tables.add_class_names(b, graph, name, values[name])
    return Assembled(b.main, b.has_halves)


def _axis_name(graph: Graph, name: str, steps: Steps, level: int) -> str:
    if steps.field in graph.inputs:
        name, level = steps.field, steps.level
    return f"{name}_{'inner_' * level}length"


def _declared(
    b: Lowering, inputs: Mapping[str, Data]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The graph's inputs and their masks, as copies whose shapes the rules may set."""
    fields, masks = {}, {}
    for name, data in inputs.items():
        if tables.reads_cells(data):
            fields[name] = tables.declared(b, data)
            continue
        spec, dtype = data.output, fed_dtype(data)
        dtype = INT64 if spec.classes else FLOAT32 if dtype == jnp.bfloat16 else dtype
        axes = ["batch", *(f"{name}_{'inner_' * each.level}length" for each in spec.steps)]
        fields[name] = _add_input(b, name, dtype, [*axes, *spec.shape])
        if spec.steps:
            masks[name] = _add_input(b, mask_of(name), BOOL, axes)
    return fields, masks


def _add_input(b: Lowering, name: str, dtype: DType, shape: Sequence[Any]) -> Tensor:
    b.main.inputs.append(Tensor(name, dtype, tuple(shape)))
    return Tensor(name, dtype)


def _add_output(
    b: Lowering, name: str, y: Tensor, shape: Sequence[Any], zeros: Sequence[Tensor]
) -> None:
    """It depends on the assertions, so that no runtime leaves them out."""
    if zeros:
        y = b.op("Reshape", y, reduce(partial(b.op, "Add"), zeros, b.op("Shape", y)), allowzero=1)
    made = b.copy(y)
    made.name, made.shape = name, tuple(shape)
    b.main.outputs.append(made)


def _assertion(b: Lowering, text: str, holds: Tensor) -> Tensor:
    """0, or an error. ONNX has no operator for that, but a runtime names the node that fails."""
    b.scope = text
    return b.op("Gather", [0], b.cast(b.op("Not", holds), INT64))


def _converted(b: Lowering, x: Tensor, data: Data) -> Tensor:
    if data.output.classes:
        # Casting would wrap an id that is far out of range back into it.
        x = b.where(b.op("Equal", b.cast(b.cast(x, INT32), INT64), x), x, -1)
    return b.cast(x, held_as(fed_dtype(data)))


def _fit_lengths(
    b: Lowering,
    sizes: Sizes,
    symbols: Mapping[str, Sequence[str]],
    fields: Mapping[str, Tensor],
    masks: Mapping[str, Tensor],
) -> dict[str, Tensor]:
    """Give each symbol of a length its value. Returns the conditions on the inputs' sizes."""
    needed: dict[str, list[Tensor]] = {}
    met = {}
    for name, mask in masks.items():
        rank = len(symbols[name]) + 1
        same = b.op("Equal", b.op("Shape", mask), b.op("Shape", fields[name], end=rank))
        all_same = b.op("ReduceMin", b.cast(same, INT32), keepdims=0)
        met[f"{mask_of(name)} must have the shape of {name}"] = b.cast(all_same, BOOL)
        for axis, symbol in enumerate(symbols[name], 1):
            length = b.op("Shape", mask, start=axis, end=axis + 1)
            others = [each for each in range(rank) if each != axis]
            used = b.cast(b.op("ReduceMax", b.cast(mask, INT32), axes=others, keepdims=0), INT64)
            numbers = b.op("CumSum", b.op("Expand", 1, length), b.scalar(0))
            longest = b.op("ReduceMax", b.op("Mul", used, numbers))
            needed.setdefault(symbol, []).append(longest if sizes.rounded else length)
            if sizes.most:
                most = sizes.most // sizes.unit * sizes.unit
                met[f"{name} must have at most {most} steps"] = b.op("LessOrEqual", longest, most)
    for symbol, lengths in needed.items():
        value = b.op("Max", *lengths, 1)
        if sizes.rounded:
            units = b.constant(2 ** np.arange(27), INT64)
            fits = b.op("LessOrEqual", value, b.op("Mul", units, SHORTEST))
            value = b.op("ReduceMin", b.where(fits, units, 2**27))
        b.symbols[symbol] = b.op("Min", value, sizes.most // sizes.unit) if sizes.most else value
    return met


def _resized(b: Lowering, x: Tensor, lengths: Sequence[Tensor]) -> Tensor:
    """`x`, cut or padded with zeros to these lengths on the axes after the first."""
    if not lengths:
        return x
    dtype, wanted, count = x.dtype, b.vector(lengths), len(lengths)
    x = b.op(
        "Slice",
        b.cast(x, INT32 if dtype == BOOL else dtype),
        [0] * count,
        wanted,
        list(range(1, count + 1)),
    )
    shape = b.op("Shape", x)
    lacking = b.op("Sub", wanted, b.op("Shape", x, start=1, end=count + 1))
    zeros = b.op("Mul", shape, 0)
    after = b.op("Concat", [0], lacking, b.op("Slice", zeros, [count + 1], [64]), axis=0)
    return b.cast(b.op("Pad", x, b.op("Concat", zeros, after, axis=0)), dtype)
