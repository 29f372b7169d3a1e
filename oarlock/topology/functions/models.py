"""A whole model as one function of its parameters and a batch."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from oarlock.base.checks import describe
from oarlock.base.errors import ArgumentError, ConfigError
from oarlock.topology.attr import Param
from oarlock.topology.builder.network import parse_network
from oarlock.topology.builder.node import Layer, spec_of, start
from oarlock.topology.compiler.graph import unique_names
from oarlock.topology.data_type import InputType, resolved
from oarlock.topology.functions import trees
from oarlock.topology.functions.equinox_parts import equinox_parts
from oarlock.topology.functions.function import (
    PROBED_ROWS,
    PROBED_STEPS,
    Callee,
    Filler,
    Function,
    Given,
    Padded,
    Probe,
    shaped,
)
from oarlock.topology.functions.kinds import code_layer, rows_like
from oarlock.topology.functions.parts import Parts
from oarlock.topology.functions.topology import Topology
from oarlock.topology.functions.trees import Initial, Tree, take_apart
from oarlock.topology.kinds.data import data

Inputs = Mapping[str, InputType]
Losses = Callable[..., Any] | Mapping[str, Callable[..., Any]]


def from_function(
    loss: Losses,
    params: Any,
    inputs: Inputs,
    *,
    predict: Callable[..., Any] | None = None,
    state: Any = None,
) -> Topology:
    """A topology from any JAX function.

    Args:
        loss: `loss(params, batch)` gives a cost for each sample, or those and a dict of metrics
            with a value for each sample or one for the batch. Any of them may be `weighted`.
            Arguments named `key`, `training` and `step` are filled in. A dict of such functions
            gives a cost of each name, for a trainer's `Objective`s.
        params: A pytree of the arrays to train, at their initial values.
        inputs: The type of each field of `batch`, by name, in the order of a tuple sample.
        predict: `predict(params, batch)` gives what `infer` returns: an array, or a dict of them.
        state: A pytree that is kept and not trained. Both functions get it as `state`, and `loss`
            returns `(result, next_state)`.

    Example:
        >>> import numpy as np
        >>> from oarlock import infer, parameters, topology
        >>> from oarlock.topology import data_type
        >>> def predict(params, batch):  # x is [batch, 3], and the result [batch]
        ...     return batch["x"] @ params["w"]
        >>> def loss(params, batch):  # one loss for each sample, not their mean
        ...     return (predict(params, batch) - batch["y"]) ** 2
        >>> inputs = {"x": data_type.array(3), "y": data_type.array(())}
        >>> model = topology.from_function(loss, {"w": np.ones(3)}, inputs, predict=predict)
        >>> infer(model, parameters.create(model), [{"x": [1, 2, 3]}])
        array([6.], dtype=float32)
    """
    return from_model(
        Model(params, state, parts=equinox_parts(params, state)), loss, predict, inputs
    )


@dataclass
class Model:
    """How a library's model is taken apart, called and put together. This one is for plain JAX.

    Attributes:
        static: The names of the parameters that no trainer trains.
        max_lengths: The most steps that it can take, for those sequence fields that have a limit.
        filled: See `Function`. It takes the place of `joined`.
    """

    params: Any
    state: Any
    parts: Parts = dataclasses.field(default_factory=Parts, kw_only=True)
    static: frozenset[str] = dataclasses.field(default=frozenset(), kw_only=True)
    max_lengths: Mapping[str, int] = dataclasses.field(default_factory=dict, kw_only=True)
    filled: Filler | None = dataclasses.field(default=None, kw_only=True)

    first_argument = "params"
    # Whether its sequences may be padded to other lengths than powers of two.
    fine_lengths = False

    def name(self, path: str) -> str:
        """The name of a parameter in the pool."""
        return trees.parameter_name(path)

    def state_name(self, path: str) -> str:
        """The name of a leaf of the state in the pool."""
        return trees.state_name(path)

    def call(self, function: Callee, given: Given) -> tuple[Any, Any]:
        """What `function` returns, and the next state where the library keeps track of it."""
        return function(given.params, given.inputs, **given._asdict()), None

    def joined(self, params: Any, state: Any) -> Any:
        """What `Topology.trained` gives."""
        return trees.joined(params, state)

    @property
    def passes_state(self) -> bool:
        """Whether the user's functions take the state, and the loss returns the next."""
        return self.state is not None


def from_model(model: Model, loss: Any, predict: Any, inputs: Inputs) -> Topology:
    """The topology of a model of any library."""
    passes_state = model.passes_state
    _check_inputs(inputs)
    arguments = (
        (model.first_argument, "batch"),
        ("key", "training", "step", *["state", "frozen"] * passes_state),
    )
    callees = {
        name: Callee(each, f"loss[{name!r}]" if each is not loss else "loss", *arguments)
        for name, each in _named_losses(loss, inputs).items()
    }
    for callee in callees.values() if passes_state else ():
        callee.require_state()
    params, state, initial = take_apart(model.params, model.state, model.name, model.state_name)
    # The closures below outlive this call in caches, which must not hold the initial arrays.
    model = replace(model, params=None, state=None)
    fields = _data_layers(inputs, params)
    builder = _Builder(fields, initial, model, [*callees] if isinstance(loss, Mapping) else [])
    shapes = builder.batch()

    def wrapped(callee: Callee) -> Function:
        def call(given: Given) -> tuple[Any, Any]:
            batch = _filled(given.inputs, shapes)
            returned, state = model.call(callee, given._replace(inputs=batch))
            return callee.with_state(returned) if passes_state else (returned, state)

        return Function(
            callee.subject,
            call,
            params,
            state,
            True,
            model.joined,
            model.parts,
            filled=model.filled,
        )

    functions = {name: wrapped(callee) for name, callee in callees.items()}
    predictions = []
    if predict is not None:
        first = next(iter(functions.values()))
        predictions = builder.predictions(model, Callee(predict, "predict", *arguments), first)
    probes = {name: function.probe(shapes) for name, function in functions.items()}
    if isinstance(loss, Mapping):
        costs = [
            builder.layer(
                "function_cost", name, functions[name], probes[name], fields, reported_as=renamed
            )
            for name, renamed in _metric_names(probes).items()
        ]
    else:
        name = builder.free_name("cost")
        costs = [builder.layer("function_cost", name, functions["cost"], probes["cost"], fields)]
    topology = parse_network(costs, predictions)
    assert isinstance(topology, Topology)
    return topology


class _Builder:
    """Makes the layers that share a model's fields and parameters."""

    def __init__(
        self,
        fields: Mapping[str, Layer],
        initial: Initial,
        model: Model,
        losses: list[str],
    ) -> None:
        self._fields = fields
        self._initial = initial
        self._static, self._max_lengths = model.static, model.max_lengths
        self._fine_lengths = model.fine_lengths
        self._names = [*fields, *losses]

    def batch(self, halved: Collection[str] = ()) -> dict[str, Any]:
        """The shapes to trace on. The sequences that are `halved` have half as many steps."""
        batch = {}
        for name, field in self._fields.items():
            if spec_of(field).steps:
                leading = PROBED_ROWS, max(1, self._steps(name) // (1 + (name in halved)))
                batch[name] = Padded(rows_like(field, *leading), shaped(leading, bool))
            else:
                batch[name] = rows_like(field, PROBED_ROWS)
        return batch

    def _steps(self, name: str) -> int:
        return min(PROBED_STEPS, self._max_lengths.get(name, PROBED_STEPS))

    def free_name(self, wanted: str) -> str:
        self._names = unique_names([*self._names, wanted])
        return self._names[-1]

    def layer(
        self, type: str, name: str, function: Function, probe: Probe, reads: Any, **options: Any
    ) -> Layer:
        inputs = [self._fields[each] for each in reads]
        attrs = {
            slot: Param(slot, is_static=slot in self._static or None) for slot in self._initial
        }
        limits = self._max_lengths
        if limited := [(at, limits[each]) for at, each in enumerate(reads) if each in limits]:
            options["max_lengths"] = limited
        if self._fine_lengths and any(spec_of(each).steps for each in inputs):
            options["fine_lengths"] = True
        conf = start(type, name, inputs)
        return code_layer(conf, inputs, function, probe, self._initial, attrs, **options)

    def predictions(self, model: Model, callee: Callee, loss: Function) -> list[Layer]:
        """A layer for each array that `callee` returns, which reads only the fields it needs."""
        shapes = self.batch()

        def picking(name: str | None) -> Function:
            def call(given: Given) -> tuple[Any, Any]:
                batch = _filled(given.inputs, shapes)
                returned, _ = model.call(callee, given._replace(inputs=batch, training=False))
                return jax.tree.map(_widened, returned if name is None else returned[name]), None

            return replace(loss, subject=callee.subject, call=call, is_cost=False)

        whole = picking(None)
        probe = whole.probe(shapes)
        if not isinstance(probe.result.output, Mapping):
            return [self._prediction(self.free_name("prediction"), whole, probe)]
        layers = []
        for name in probe.result.output:
            if self.free_name(name) != name:
                raise ConfigError(
                    f"{callee.subject} returns {name!r}, which is also "
                    f"{'an input' if name in self._fields else 'a loss'}'s name. Rename one."
                )
            function = picking(name)
            layers.append(self._prediction(name, function, function.probe(shapes)))
        return layers

    def _prediction(self, name: str, function: Function, probe: Probe) -> Layer:
        fields = self._fields
        reads = [each for each in fields if any(jax.tree.leaves(probe.reads[each]))] or [*fields]
        sequences = [at for at, each in enumerate(reads) if spec_of(fields[each]).steps]
        shape: tuple[int, ...] = getattr(probe.result.output, "shape", ())
        if (
            shape[1:2] not in [(self._steps(reads[at]),) for at in sequences]
            or function.probe(self.batch(fields)).result.output.shape == shape
        ):
            return self.layer("function", name, function, probe, reads)
        if len(sequences) > 1:
            followed = self._followed(function, [reads[at] for at in sequences], shape[1])
            sequences = [reads.index(each) for each in followed]
        paired = {"same_lengths": sequences[1:]} if sequences[1:] else {}
        return self.layer(
            "function", name, function, probe, reads, steps=sequences[0], shape=shape[2:], **paired
        )

    def _followed(self, function: Function, sequences: list[str], steps: int) -> list[str]:
        """The sequence whose steps a result has, or those that the function pairs step by step."""
        paired = []
        for name in sequences:
            try:
                output = function.probe(self.batch([name])).result.output
            except (TypeError, ValueError):
                paired.append(name)
            else:
                if output.shape[1] == steps // 2:
                    return [name]
        return paired or sequences


def _named_losses(loss: Any, fields: Inputs) -> Mapping[str, Any]:
    if not isinstance(loss, Mapping):
        return {"cost": loss}
    if not (loss and all(isinstance(name, str) and name and callable(loss[name]) for name in loss)):
        raise ArgumentError(
            'loss must be a function, or a dict of them by name, as in {"critic": f}, got '
            f"{describe(loss)}."
        )
    if taken := [name for name in loss if name in fields]:
        raise ArgumentError(f"The loss {taken[0]!r} has the name of an input. Rename one.")
    return loss


def _metric_names(probes: Mapping[str, Probe]) -> dict[str, dict[str, str]]:
    """For each loss, "loss.metric" for those of its metrics whose names would be ambiguous."""
    uses = Counter([*probes, *(name for each in probes.values() for name in each.result.metrics)])
    return {
        loss: {name: f"{loss}.{name}" for name in probe.result.metrics if uses[name] > 1}
        for loss, probe in probes.items()
    }


def _filled(batch: Mapping[str, Any], shapes: Mapping[str, Any]) -> dict[str, Any]:
    """In the order of `shapes`, with zeros for fields that a function may look up and ignore."""
    rows = len(jax.tree.leaves(batch)[0])
    steps = [each.mask.shape[1] for each in batch.values() if isinstance(each, Padded)]

    def zeros(like: Any) -> Any:
        if not isinstance(like, Padded):
            return jnp.zeros((rows, *like.shape[1:]), like.dtype)
        leading = rows, steps[0] if steps else PROBED_STEPS
        return Padded(*(jnp.zeros(leading + each.shape[2:], each.dtype) for each in like))

    return {name: batch[name] if name in batch else zeros(like) for name, like in shapes.items()}


def _widened(array: Any) -> Any:
    """Few programs know bfloat16."""
    return array.astype(jnp.float32) if getattr(array, "dtype", None) == jnp.bfloat16 else array


def _check_inputs(inputs: object) -> None:
    if not (isinstance(inputs, Mapping) and inputs):
        raise ArgumentError(
            'inputs must give the type of each field, as in {"x": data_type.array((28, 28))}, got '
            f"{describe(inputs)}."
        )


def _data_layers(inputs: Inputs, params: Tree) -> dict[str, Layer]:
    is_double = any(each.name in ("float64", "complex128") for each in params.dtypes.values())
    default = "float64" if is_double else "float32"
    fields = {
        name: data(name, resolved(kind, default) if isinstance(kind, InputType) else kind)
        for name, kind in inputs.items()
    }
    for name, field in fields.items():
        if len(spec_of(field).steps) > 1:
            raise ArgumentError(
                f"Input {name!r} is a nested sequence, which a function cannot take. Pad it "
                "yourself, and declare it with data_type.array."
            )
    return fields
