"""The layers that run a user's function. A config has their shapes, and a Topology their code."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from oarlock.backend.rewrite import with_products_in
from oarlock.base.checks import describe
from oarlock.base.errors import ConfigError
from oarlock.proto import EvaluatorConfig, LayerConfig
from oarlock.proto.shapes import Shape
from oarlock.topology.attr import Param
from oarlock.topology.builder.node import Evaluator, Layer, finish, spec_of, start
from oarlock.topology.compiler.values import Spec, Value
from oarlock.topology.functions.function import PROBED_ROWS, Function, Padded, Probe, shaped
from oarlock.topology.functions.trees import Initial
from oarlock.topology.inputs.ragged import SparseRows
from oarlock.topology.kinds.base import CostKind, LayerKind, Run, Weight, layer_kind
from oarlock.topology.kinds.data import AS_FED, Data


@dataclass(frozen=True, eq=False)
class Code:
    """A layer's function, and what its trace showed. Equal configs with other code differ."""

    function: Function
    draws: bool
    safe_in_loop: bool


@layer_kind("custom")
class Custom(LayerKind):
    """A function of rows. It gets a list of its inputs' arrays, and then which rows are real.

    Attributes:
        code: Set by the builder, and then by each Graph.
        initial: The values to start from, by slot. Only the builder sets them.
    """

    code: Code
    initial: Initial

    @property
    def safe_in_loop(self) -> bool:
        """Whether it may be part of a burst."""
        return self.code.safe_in_loop

    def setup(self) -> Spec:
        self.expect_inputs(1, float("inf"))
        options = self.options
        try:
            for group in ("params", "state"):
                for slot, shape in options[group].items():
                    self.weights[slot] = Weight(tuple(map(int, shape)), is_state=group == "state")
            self.extras = {name: Spec((1,)) for name in options["metrics"]}
            return Spec(tuple(map(int, options["shape"])))
        except (KeyError, TypeError, ValueError, AttributeError):
            raise self.error("has options that do not give the shapes of a function.") from None

    def forward(self, weights: Mapping[str, jax.Array], inputs: Sequence[Value], run: Run) -> Value:
        function, given = self.code.function, self.arguments(inputs)
        key = run.key() if run.training and self.code.draws else run.key_if_given()
        call = partial(function, run.training, frozen=run.frozen)
        if run.dtype != jnp.float32:
            call = partial(with_products_in, run.dtype, call)
        result = call(dict(weights), given, jax.random.key(0) if key is None else key)
        if result.metrics.keys() != self.extras.keys():
            raise ConfigError(
                f"{function.subject} must always give the same metrics, but gave "
                f"{list(self.extras)} at first and {list(result.metrics)} now."
            )
        for slot, value in result.state.items():
            run.update(slot, value)
        run.written.update(jax.lax.stop_gradient(result.written))
        checked_shape(function, result.output, len(jax.tree.leaves(given)[0]))
        return self.value(result.output, result.metrics, inputs)

    def arguments(self, inputs: Sequence[Value]) -> Any:
        """The inputs, as the function takes them."""
        return [*map(_dense, inputs), inputs[0].valid]

    def value(self, output: Any, metrics: Mapping[str, Any], inputs: Sequence[Value]) -> Value:
        """The function's output, as other layers take it."""
        return Value(jnp.asarray(output, jnp.float32), extras=metrics)


@layer_kind("custom_cost")
class CustomCost(Custom, CostKind):
    """The same, giving each row's cost."""


@layer_kind("function")
class WholeModel(Custom):
    """A function of a dict of fields. With the option `steps`, its output follows that input's."""

    rowwise = False

    def setup(self) -> Spec:
        shape, self._follows = super().setup().shape, self.options.get("steps")
        return Spec(shape, steps=() if self._follows is None else self.inputs[self._follows].steps)

    def arguments(self, inputs: Sequence[Value]) -> Any:
        return {self.source_name(at): _field(value) for at, value in enumerate(inputs)}

    def value(self, output: Any, metrics: Mapping[str, Any], inputs: Sequence[Value]) -> Value:
        if self._follows is None:
            return Value(jnp.asarray(output), extras=metrics)
        levels = inputs[self._follows].levels
        return Value(levels[0].from_padded(output), levels=levels)


@layer_kind("function_cost")
class WholeModelCost(WholeModel, CostKind):
    """The same, giving each sample's cost. Its slots are named as its parameters are."""


def code_layer(
    conf: LayerConfig,
    inputs: Sequence[Layer],
    function: Function,
    probe: Probe,
    initial: Initial,
    attrs: Mapping[str, Param],
    **options: Any,
) -> Layer:
    """The layer of a function, with an evaluator for each of its metrics."""
    for entry, source in zip(conf.inputs, inputs, strict=True):
        if _dtype_as_fed(source):
            entry.input_layer_argument = AS_FED
    metrics = list(probe.result.metrics)
    if unfit := [name for name in metrics if not (isinstance(name, str) and name)]:
        raise ConfigError(f"{function.subject} must name its metrics with text, got {unfit[0]!r}.")
    described = {
        "shape": checked_shape(function, probe.result.output, PROBED_ROWS),
        "params": function.params.shapes,
        "state": function.state.shapes,
        "metrics": metrics,
    }
    conf.options = json.dumps(described | options)
    made = finish(conf, inputs, conf.type, attrs)
    assert isinstance(made._kind, Custom)
    made._kind.code, made._kind.initial = Code(function, probe.draws, probe.safe_in_loop), initial
    made._evaluators = [_mean_of(made, name) for name in metrics]
    return made


def rows_like(source: Layer, *leading: int) -> Any:
    """What a function gets from this layer, with these axes before those of a row."""
    spec = spec_of(source)
    dtype = _dtype_as_fed(source) or (jnp.float32 if spec.classes is None else jnp.int32)
    return shaped((*leading, *spec.shape), dtype)


def checked_shape(function: Function, output: Any, rows: int) -> Shape:
    """The shape of one row of a function's output."""
    shape: Shape = getattr(output, "shape", ())
    if shape[:1] != (rows,):
        raise ConfigError(
            f"{function.subject} must return an array with one row for each sample, {rows} here, "
            f"but returned {describe(output)}."
        )
    return shape[1:]


def _mean_of(cost: Layer, metric: str) -> Evaluator:
    """An evaluator reads whole layers, so one picks the metric from the cost's extra outputs."""
    conf = start("addto", None, [cost])
    conf.inputs[0].input_layer_argument = metric
    return Evaluator(EvaluatorConfig(name=metric, type="sum"), [finish(conf, [cost], "metric")])


def _dtype_as_fed(source: Layer) -> str | None:
    return source._kind.dtype if isinstance(source._kind, Data) else None


def _dense(value: Value) -> Any:
    return value.rows if isinstance(value.data, SparseRows) else value.data


def _field(value: Value) -> Any:
    if not value.levels:
        return _dense(value)
    return Padded(value.levels[0].to_padded(_dense(value)), value.levels[0].mask)
