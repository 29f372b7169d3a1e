"""Running layers in order: a whole model's, or those of one step of a recurrent group."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from oarlock.base.errors import DataError
from oarlock.topology.compiler.activations import apply_epilogue
from oarlock.topology.compiler.lookups import TableRows
from oarlock.topology.compiler.precision import forward_in_precision
from oarlock.topology.compiler.saturation import with_layer_residual
from oarlock.topology.compiler.values import Value
from oarlock.topology.compiler.vertex import Vertex
from oarlock.topology.inputs.ragged import along
from oarlock.topology.kinds.base import CostKind, LayerKind, Run
from oarlock.topology.kinds.data import Data


@dataclass(frozen=True)
class Outcome:
    """One pass over one batch.

    Attributes:
        values: The output of each layer that ran.
        costs: Each cost layer's sum and normaliser, before its `coeff`.
        state: The next values of the state parameters that changed.
        written: The values that layers assigned to other parameters, as `nnx.WeightNorm` does. The
            gradient is that of the values before, and the update starts from these.
    """

    values: dict[str, Value]
    costs: dict[str, tuple[jax.Array, jax.Array | float]]
    state: dict[str, jax.Array]
    written: dict[str, jax.Array] = field(default_factory=dict)


class Context(NamedTuple):
    """What all layers of a pass share. `arrays` are the parameters, and `frozen` names some."""

    arrays: Mapping[str, Any]
    training: bool
    num_samples: int
    key: jax.Array | None
    dtype: Any = jnp.float32
    step: Any = 0
    frozen: frozenset[str] = frozenset()

    def at_step(self, step: jax.Array) -> "Context":
        """With random numbers of that step's own."""
        return self if self.key is None else self._replace(key=jax.random.fold_in(self.key, step))


def run_vertices(
    vertices: Mapping[str, Vertex],
    known: Mapping[str, Value],
    context: Context,
    fed: Mapping[str, Any] | None = None,
) -> Outcome:
    """Run those of `vertices` whose values are not `known`. Data layers get what is `fed`."""
    outcome = Outcome(dict(known), {}, {})
    settings = context.training, context.num_samples, context.key, context.dtype
    for name, vertex in vertices.items():
        if name in known:
            continue
        inputs = [Value(fed[name])] if fed and name in fed else []
        inputs.extend(_output(outcome.values[source], extra) for source, extra in vertex.sources)
        frozen = frozenset(slot for slot, each in vertex.slots.items() if each in context.frozen)
        run = Run(name, *settings, step=context.step, frozen=frozen)
        with jax.named_scope(name):
            _run_layer(vertex, inputs, context.arrays, run, outcome)
    return outcome


def _output(value: Value, extra: str) -> Value:
    if not extra:
        return value
    # A group's outputs have lengths of their own, so they are whole values.
    found: Any = value.extras[extra]
    return found if isinstance(found, Value) else Value(found, levels=value.levels)


def _run_layer(
    vertex: Vertex, inputs: Sequence[Value], arrays: Mapping[str, Any], run: Run, outcome: Outcome
) -> None:
    """Add one layer's value, cost and state to `outcome`."""
    kind, name = vertex.kind, vertex.kind.conf.name
    _check_undeclared_inputs(kind, inputs)
    inputs = kind.paired(inputs)
    weights = {}
    for slot, parameter in vertex.slots.items():
        array = outcome.state.get(parameter, arrays[parameter])
        is_part = isinstance(array, TableRows)
        weights[slot] = array if is_part else _weight(kind, slot, parameter, array)

    before = copy(run)
    result = forward_in_precision(kind, weights, inputs, run)
    value = result if isinstance(result, Value) else Value(result)
    if not isinstance(kind, Data):
        _check_output(kind, value)
        value = with_layer_residual(value, kind, weights, inputs, before)
        if kind.rowwise and inputs:
            value = replace(value, levels=inputs[0].levels)
        if value.levels and not (kind.rowwise and not any(spec.sparse for spec in kind.inputs)):
            value = value.map_rows(value.levels[-1].repadded)
    outcome.values[name] = value = apply_epilogue(kind, value, run)

    if isinstance(kind, CostKind):
        if value.levels:
            value = replace(value, data=jnp.where(along(value.valid, value.data), value.data, 0))
        outcome.costs[name] = kind.total(value, run)
    for slot, update in run.updates.items():
        if slot not in kind.weights or not kind.weights[slot].is_state:
            raise kind.error(f"updates {slot!r}, which is not a Weight with is_state=True.")
        parameter = vertex.slots[slot]
        update = update if kind.keeps_dtypes else update.astype(jnp.float32)
        outcome.state[parameter] = update.reshape(arrays[parameter].shape)
    for slot, written in run.written.items():
        before = arrays[vertex.slots[slot]]
        outcome.written[vertex.slots[slot]] = written.astype(before.dtype).reshape(before.shape)


def _weight(kind: LayerKind, slot: str, parameter: str, array: Any) -> Any:
    array = array.reshape(kind.weights[slot].shape)
    if kind.keeps_dtypes or array.dtype == jnp.float32:
        return array
    if jnp.iscomplexobj(array):
        raise kind.error(f"needs real numbers, but parameter {parameter!r} is {array.dtype}.")
    return array.astype(jnp.float32)


def _check_output(kind: LayerKind, value: Value) -> None:
    axis, promised = kind.output.batch_axis, kind.output.shape
    if value.data.shape[:axis] + value.data.shape[axis + 1 :] != promised:
        raise kind.error(
            f"declared samples of shape {promised}, but returned a batch of shape "
            f"{value.data.shape}."
        )
    if absent := kind.extras.keys() - value.extras.keys():
        raise kind.error(f"declared the extra output {min(absent)!r}, but did not return it.")


def _check_undeclared_inputs(kind: LayerKind, inputs: Sequence[Value]) -> None:
    """A data layer with no type may be fed integers, which would broadcast in place of a vector."""
    for at in sorted(kind.real_inputs):
        if not kind.inputs[at].declared and inputs[at].holds_ids:
            raise DataError(
                f"Layer {kind.conf.name!r} needs real numbers of shape {kind.inputs[at].shape} "
                f"from its {kind.input_name(at)}, which was fed one integer a sample."
            )
