"""A model in test mode as a jaxpr of padded inputs, whose batch size and lengths are symbols."""

import builtins
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from oarlock.backend.device import exporting
from oarlock.compat.onnx.builder import Dim
from oarlock.topology.compiler.compiled import run_layers
from oarlock.topology.compiler.graph import Graph
from oarlock.topology.compiler.values import Steps
from oarlock.topology.functions.function import shaped
from oarlock.topology.inputs.ragged import Level, Packed, along
from oarlock.topology.kinds.consumer import LengthRule
from oarlock.topology.kinds.data import Data

SHORTEST = 16
"""`infer` pads sequences to this length, or to twice or four times as much, and so on."""

_lock = threading.RLock()


@dataclass(frozen=True)
class Sizes:
    """How free a trace's axes are. The file pads its inputs to fit.

    Attributes:
        parts: What the batch size is a multiple of.
        rows: The batch size over `parts`, if that is not free.
        shared: All sequences have one padded length.
        rounded: That length is the one that `infer` would pad the batch to.
        fixed: That length is always `most`.
        most: The most steps that a sequence may have.
    """

    parts: int = 1
    rows: int | None = None
    shared: bool = False
    rounded: bool = False
    fixed: bool = False
    most: int | None = None

    @property
    def unit(self) -> int:
        """What a padded length is a multiple of."""
        return SHORTEST if self.rounded else 1

    def symbols(self, inputs: Mapping[str, Data]) -> dict[str, list[str]]:
        """For each input, the names of its axes of steps, outermost first."""
        return {
            name: [
                f"{axis}{'' if self.shared else at}"
                for axis in ("outer", "steps")[2 - len(data.output.steps) :]
            ]
            for at, (name, data) in enumerate(inputs.items())
        }


class Traced(NamedTuple):
    """A jaxpr of the weights, the inputs, and the masks of those that are sequences.

    Attributes:
        arguments: Their shapes, as three dicts.
        results: The shapes of three more: the outputs, their masks, and by its text whether the
            inputs meet each condition that `infer` would check.
    """

    jaxpr: Any
    arguments: Any
    results: Any
    batch: Dim
    sizes: Sizes


def fed_dtype(data: Data) -> Any:
    """The type in which a data layer takes its field."""
    return jnp.dtype(data.dtype or ("float32" if data.output.classes is None else "int32"))


def traced(
    graph: Graph, outputs: Sequence[str], weights: Mapping[str, Any], sizes: Sizes
) -> Traced:
    """Raises whatever the model does, if it cannot run on such sizes."""
    layers = graph.needed_for(outputs)
    inputs = {name: data for name, data in graph.inputs.items() if name in layers}
    symbols = sizes.symbols(inputs)
    names = ["batch", *sorted({each for axes in symbols.values() for each in axes})]
    bounds = [f"{each} <= {sizes.most // sizes.unit}" for each in names[1:]] if sizes.most else []
    batch, *free = jax.export.symbolic_shape(", ".join(names), constraints=bounds)
    batch = (sizes.rows or batch) * sizes.parts
    lengths = {
        name: sizes.most if sizes.fixed else dim * sizes.unit
        for name, dim in zip(names[1:], free, strict=True)
    }
    axes: dict[str, Any] = {name: (batch, *map(lengths.get, symbols[name])) for name in inputs}
    arguments = (
        {name: shaped(each.shape, each.dtype) for name, each in weights.items()},
        {n: shaped((*axes[n], *data.output.shape), fed_dtype(data)) for n, data in inputs.items()},
        {name: shaped(axes[name], bool) for name in inputs if symbols[name]},
    )

    def forward(weights: Any, fields: Any, masks: Any) -> Any:
        fed = {name: _packed(fields[name], masks[name]) for name in masks}
        key = jax.random.key(0)
        values = run_layers(graph, layers, weights, fields | fed, training=False, key=key).values
        padded = {name: _padded(values[name].data, values[name].levels) for name in outputs}
        return (
            {name: each for name, (each, _) in padded.items()},
            {name: mask for name, (_, mask) in padded.items() if mask is not None},
            _conditions(graph, layers, fields, masks, fed),
        )

    with exporting(), _symbolic_len():
        trace = jax.jit(forward).trace(*arguments)
        # In this form, what JAX holds as one high-level primitive is spelled out.
        return Traced(trace.lojax.jaxpr, arguments, trace.out_info, batch, sizes)


def _packed(values: jax.Array, mask: jax.Array) -> Packed:
    """A nested sample ends with its last sub-sequence that has a step."""
    values, lengths = jnp.where(along(mask, values), values, 0), mask.sum(-1, jnp.int32)
    levels: tuple[Level, ...] = ()
    if mask.ndim == 3:
        numbers = jnp.arange(1, mask.shape[1] + 1, dtype=jnp.int32)[None]
        outer = Level(jnp.where(lengths > 0, numbers, 0).max(1), lengths.size, mask.shape[1])
        levels, values = (outer,), outer.from_padded(values)
        lengths = jnp.where(outer.valid, outer.from_padded(lengths), 0)
    inner = Level(lengths, mask.size, mask.shape[-1])
    return Packed(inner.from_padded(values), (*levels, inner))


def _padded(rows: jax.Array, levels: Sequence[Level]) -> tuple[jax.Array, jax.Array | None]:
    mask = None
    for level in reversed(levels):
        rows, mask = level.to_padded(rows), level.mask if mask is None else level.to_padded(mask)
    return rows, mask


def length_rules(graph: Graph, layers: Iterable[str]) -> list[LengthRule]:
    """What these layers need of the sequences that they are fed."""
    return [rule for name in layers for rule in graph.vertices[name].kind.length_rules]


def _conditions(
    graph: Graph,
    layers: Sequence[str],
    fields: Mapping[str, jax.Array],
    masks: Mapping[str, jax.Array],
    fed: Mapping[str, Packed],
) -> dict[str, jax.Array]:
    met = {}
    for name, mask in masks.items():
        text = f"{name}_mask must be true up to the end of each sequence, and false after it"
        places = jax.lax.broadcasted_iota(jnp.int32, mask.shape, mask.ndim - 1)
        met[text] = mask == (places < mask.sum(-1, keepdims=True))
    for name, ids in fields.items():
        data = graph.inputs[name]
        if (classes := data.output.classes) and data.conf.columns_conf.kind != "category":
            ids = jnp.where(masks[name], ids, 0) if name in masks else ids
            met[f"{name} must hold ids from 0 to {classes - 1}"] = (ids >= 0) & (ids < classes)

    def lengths(steps: Steps) -> jax.Array:
        return jnp.asarray(fed[steps.field].levels[steps.level].lengths)

    for _, steps, other, most in length_rules(graph, layers):
        own = lengths(steps)
        if most is not None:
            met[f"{steps.field} must have at most {most} steps"] = own <= most
        elif other is None:
            is_real = fed[steps.field].levels[0].valid if steps.level else jnp.array(True)
            text = f"{steps.field} must have no empty {'sub-' * steps.level}sequence"
            met[text] = (own > 0) | ~is_real
        else:
            text = f"{steps.field} must have the {'inner ' * steps.level}lengths of {other.field}"
            met[text] = own == lengths(other)
    return {text: each.all() for text, each in met.items()}


@contextmanager
def _symbolic_len() -> Iterator[None]:
    """Let `len(x)` give a symbolic batch size, where Python would insist on an int.

    Layers and users' functions are full of it, and no class can provide for that. Every call that
    worked before gives the same, in other threads too. `torch.export` does so with `min` and `max`.
    """
    with _lock:
        plain = builtins.len

        def length(sized: Any, /) -> Any:
            try:
                return plain(sized)
            except TypeError:
                if hasattr(sized, "__len__") and jax.export.is_symbolic_dim(n := sized.__len__()):
                    return n
                raise

        builtins.len = length
        try:
            yield
        finally:
            builtins.len = plain
