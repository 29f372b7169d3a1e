"""The one compiler: a ModelConfig as pure JAX functions."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from oarlock.backend.patterns import with_kernels
from oarlock.base.checks import describe
from oarlock.base.errors import ArgumentError, ConfigError, DataError, UnknownNameError, choices
from oarlock.proto import ParameterConfig
from oarlock.proto.dtypes import is_packed_shape, master_dtype, unpacked
from oarlock.proto.shapes import Shape, parameter_dtype, parameter_shape, same_layout
from oarlock.topology.compiler.graph import DataTypes, Graph, TopologyLike
from oarlock.topology.compiler.lookups import TableRows
from oarlock.topology.compiler.running import Context, run_vertices
from oarlock.topology.compiler.running import Outcome as Outcome
from oarlock.topology.functions.topology import unpinned
from oarlock.topology.inputs.batching import check_lengths, stack_fields
from oarlock.topology.inputs.factory import field_for
from oarlock.topology.inputs.fields import Unfit
from oarlock.topology.inputs.ragged import Packed, SparseRows
from oarlock.topology.kinds.base import CostKind

Arrays = dict[str, jax.Array]
Fed = Mapping[str, Any]


def run_layers(
    graph: Graph,
    layers: Iterable[str],
    params: Fed,
    batch: Fed,
    *,
    training: bool,
    key: jax.Array | None,
    dtype: Any = jnp.float32,
    step: Any = 0,
) -> Outcome:
    """Run `layers`, which come in running order and include all that they read."""
    vertices = {name: graph.vertices[name] for name in layers}
    fed = _fed_arrays(batch, [name for name in vertices if name in graph.inputs])
    num_samples = len(next(iter(fed.values()))) if fed else 1
    _check_mapping(params)
    used = dict.fromkeys(name for vertex in vertices.values() for name in vertex.slots.values())
    arrays = {
        name: _parameter(params[name], graph.parameters[name]) for name in used if name in params
    }
    whole = {name: each.shape for name, each in arrays.items() if not isinstance(each, TableRows)}
    check_parameters(graph, [name for name in used if name in whole or name not in arrays], whole)

    context = Context(arrays, training, num_samples, key, dtype, step, graph.frozen)
    return run_vertices(vertices, {}, context, fed)


def _parameter(given: Any, config: ParameterConfig) -> Any:
    """In the dtype in which it was given. Each layer casts what it reads, if it must."""
    if isinstance(given, TableRows):
        return given
    return unpacked(jnp.asarray(given), parameter_shape(config), parameter_dtype(config))


def objective(graph: Graph, outcome: Outcome, *, mean: bool = True) -> jax.Array:
    """What training minimises: every cost times its `coeff`, as a mean or as a sum."""
    require_cost(graph)
    first, *rest = (
        graph.costs[name].conf.coeff * (mean_of(total, normaliser) if mean else total)
        for name, (total, normaliser) in outcome.costs.items()
    )
    return sum(rest, first)


def mean_of(total: jax.Array, normaliser: jax.Array | float) -> jax.Array:
    """A cost's mean. Where the normaliser is 0 it is 0, and so is its gradient."""
    if isinstance(normaliser, int | float) and normaliser:
        return total / normaliser
    is_empty = normaliser == 0
    return jnp.where(is_empty, 0, total / jnp.where(is_empty, 1, normaliser))


def reported_scale(cost: CostKind) -> float:
    """The factor of a cost in reports. Paddle leaves `coeff` out of them."""
    return cost.conf.coeff if cost.conf.coeff_scales_value else 1.0


def require_cost(graph: Graph) -> None:
    """Refuse a model that has nothing to minimise."""
    if not graph.costs:
        raise ConfigError(
            "The topology has no cost layer. Pass one to parse_network, such as "
            "layer.classification_cost(output, label)."
        )


def check_parameters(graph: Graph, names: Iterable[str], shapes: Mapping[str, Shape]) -> None:
    """Refuse weights, given by their `shapes`, that lack or misshape one of `names`."""
    for name in graph.inputs:
        if (mean := f"_{name}/standardized.mean") in shapes and mean not in graph.parameters:
            raise ConfigError(
                f"These weights were trained with {name!r} standardized by a layer, which this "
                'topology lacks. Use the one in their run\'s folder, as topology.load("run") gives.'
            )
    for name in names:
        declared = parameter_shape(config := graph.parameters[name])
        if name in shapes and (
            same_layout(shapes[name], declared)
            or is_packed_shape(shapes[name], declared, parameter_dtype(config))
        ):
            continue
        layer = next(each for each, v in graph.vertices.items() if name in v.slots.values())
        found = f"has shape {shapes[name]}" if name in shapes else "is missing"
        raise ConfigError(
            f"Parameter {name!r} {found} in the weights given, but layer {layer!r} needs it with "
            f"shape {declared}. Were they made for another topology?"
        )


def _check_mapping(params: object) -> None:
    if not isinstance(params, Mapping):
        raise ArgumentError(f"params must be a dict of arrays, got {describe(params)}.")


def _fed_array(name: str, field: Any) -> Any:
    if isinstance(field, Packed | SparseRows):
        return jax.tree.map(jnp.asarray, field)
    try:
        return jnp.asarray(field)
    except (TypeError, ValueError, OverflowError):
        raise DataError(
            f"Field {name!r} of the batch must be an array of numbers, got {describe(field)}."
        ) from None


def _fed_arrays(batch: Fed, names: Sequence[str]) -> Arrays:
    if not isinstance(batch, Mapping):
        raise ArgumentError(f"batch must be a dict of arrays by data layer, got {describe(batch)}.")
    if missing := [name for name in names if name not in batch]:
        raise DataError(f"The batch has no field {missing[0]!r}. It has {list(batch)}.")
    fed = {name: _fed_array(name, batch[name]) for name in names}
    shapes = {name: getattr(each, "shape", None) or _count(each) for name, each in fed.items()}
    if len({shape[:1] for shape in shapes.values()}) > 1 or not all(shapes.values()):
        raise DataError(f"All fields need the same number of samples on axis 0, but have {shapes}.")
    return fed


def _count(field: Any) -> Shape:
    return (len(field),) if isinstance(field, Packed | SparseRows) else ()


class CompiledModel:
    """A model's pure functions, which work under `jax.jit`, `jax.grad` and `jax.vmap`.

    `params` is a dict of arrays, such as `dict(pool)`. `batch` maps the names of data layers to
    arrays with samples on their first axis.
    """

    def __init__(self, config: TopologyLike, data_types: DataTypes | None = None) -> None:
        self._graph = Graph(unpinned(config), data_types)

    def forward(
        self,
        params: Fed,
        batch: Fed,
        *,
        outputs: str | Sequence[str] | None = None,
        training: bool = False,
        key: jax.Array | None = None,
        step: ArrayLike = 0,
    ) -> dict[str, Any]:
        """The values of the layers named in `outputs`, by default the topology's outputs.

        Only the layers and fields that they need are used. Dropout in training needs a `key`.
        A sequence comes as a pytree, whose `unpack()` gives one array for each sample.
        `step` goes to those of your functions that take it.
        """
        graph = self._graph
        names = [outputs] if isinstance(outputs, str) else outputs or graph.outputs
        if not (isinstance(names, Collection) and all(isinstance(each, str) for each in names)):
            raise ArgumentError(f"outputs must be the names of layers, got {describe(outputs)}.")
        layers = graph.needed_for(names)

        def results() -> list[Any]:
            found = run_layers(graph, layers, params, batch, training=training, key=key, step=step)
            return [found.values[name].result() for name in names]

        return dict(zip(names, with_kernels(results, (params, batch)), strict=True))

    def pack(self, columns: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
        """A checked batch, from a list of the samples' values for each data layer.

        Sequences and sparse vectors need this. It runs on the host, so call it outside `jax.jit`.
        """
        graph, taken = self._graph, {}
        for name in columns:
            if name not in graph.inputs:
                raise UnknownNameError(
                    f"There is no data layer {name!r}. {choices(name, graph.inputs)}"
                )
        counts = {name: len(column) for name, column in columns.items()}
        if len(set(counts.values())) != 1 or 0 in counts.values():
            raise DataError(f"All fields need the same number of samples, but have {counts}.")
        fields = {name: field_for(graph.inputs[name]) for name in columns}
        try:
            for name, field in fields.items():
                taken[name] = field.take_all(columns[name])
            arrays = stack_fields(list(fields.values()), list(taken.values()), short=False)
            batch = dict(zip(fields, arrays, strict=True))
            check_lengths(graph.length_rules(graph.computable_from(batch)), batch)
        except Unfit as problem:
            raise DataError(
                f"Field {problem.field or name!r} of sample {problem.row} {problem}"
            ) from None
        return batch

    @overload
    def value_and_grad(
        self,
        params: Fed,
        batch: Fed,
        key: jax.Array | None = None,
        *,
        with_state: Literal[False] = False,
        step: ArrayLike = 0,
    ) -> tuple[jax.Array, Arrays]: ...

    @overload
    def value_and_grad(
        self,
        params: Fed,
        batch: Fed,
        key: jax.Array | None = None,
        *,
        with_state: Literal[True],
        step: ArrayLike = 0,
    ) -> tuple[tuple[jax.Array, Arrays], Arrays]: ...

    def value_and_grad(
        self,
        params: Fed,
        batch: Fed,
        key: jax.Array | None = None,
        *,
        with_state: bool = False,
        step: ArrayLike = 0,
    ) -> tuple[Any, Arrays]:
        """`(cost, gradients)` in training mode, for the cost's mean over the samples.

        There is a gradient for each entry of `params`, and it is zero for a static one. With
        `with_state` the result is `((cost, state), gradients)`, where `state` holds the next values
        of batch norm's moving statistics. A complex parameter's gradient is that of `jax.grad`, so
        descent follows its conjugate.
        """
        graph = self._graph
        _check_mapping(params)

        def differentiable(trained: Fed) -> tuple[jax.Array, tuple[Any, Arrays]]:
            merged = {**params, **trained}
            outcome = run_layers(
                graph, graph.vertices, merged, batch, training=True, key=key, step=step
            )
            reported = sum(
                mean_of(reported_scale(graph.costs[name]) * total, normaliser)
                for name, (total, normaliser) in outcome.costs.items()
            )
            return objective(graph, outcome), (reported, outcome.state)

        trained = {
            name: jnp.asarray(params[name], master_dtype(parameter_dtype(graph.parameters[name])))
            for name in graph.trainable
            if name in params
        }
        found, (cost, state) = jax.grad(
            lambda trained: with_kernels(lambda: differentiable(trained), (params, batch)),
            has_aux=True,
        )(trained)
        gradients = {
            name: found[name] if name in found else jnp.zeros_like(params[name]) for name in params
        }
        return ((cost, state) if with_state else cost), gradients


def compile(config: TopologyLike, data_types: DataTypes | None = None) -> CompiledModel:
    """Check a topology, and give its `forward` and `value_and_grad` functions.

    `data_types` gives the types of data layers, by name, for a config that does not carry them.
    """
    return CompiledModel(config, data_types)
