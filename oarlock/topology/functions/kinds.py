"""The layers that run a user's function. A config has their shapes, and a Topology their code."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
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
from oarlock.topology.functions.frozen import note_prediction, with_frozen_state
from oarlock.topology.functions.function import PROBED_ROWS, Function, Padded, Probe, Result, shaped
from oarlock.topology.functions.pins import Pin
from oarlock.topology.functions.trees import Initial
from oarlock.topology.inputs.ragged import SparseRows
from oarlock.topology.kinds.base import CostKind, LayerKind, Run, Weight, layer_kind
from oarlock.topology.kinds.data import AS_FED, Data

_WEIGHTS = ""
"""Where a weighted cost's value keeps its weights, among its metrics. No metric has this name."""


@dataclass(frozen=True, eq=False)
class Code:
    """A layer's function, and what its trace showed. Equal configs with other code differ.

    Attributes:
        pin: Holds the function to the values that it closed over when it was first used. With
            None it sees those of the moment.
    """

    function: Function
    draws: bool
    safe_in_loop: bool
    pin: Pin | None

    def refreshed(self) -> "Code":
        """Itself, or a new Code if the function now computes something else."""
        pin = self.pin
        # A prediction is pinned by its first use, which may come long after training.
        if pin is None or not (pin.is_set or True in pin.modes):
            return self
        if pin.is_set:
            if not pin.has_changed():
                return self
            pin = Pin(self.function, pin.inputs, pin.modes, pin.unfed)
            if True not in pin.modes:
                return replace(self, pin=pin)
        probe = pin.set()
        if pin is self.pin and (probe.draws, probe.safe_in_loop) == (self.draws, self.safe_in_loop):
            return self
        return Code(self.function, probe.draws, probe.safe_in_loop, pin)


@layer_kind("custom")
class Custom(LayerKind):
    """A function of rows. It gets a list of its inputs' arrays, and then which rows are real.

    Attributes:
        code: Set by the builder, and then by each Graph.
        initial: The values to start from, by slot. Only the builder sets them.
    """

    keeps_dtypes = True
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
            weighted = options.get("weighted_metrics", ())
            self.extras = {name: Spec((1 + (name in weighted),)) for name in options["metrics"]}
            return Spec(tuple(map(int, options["shape"])))
        except (KeyError, TypeError, ValueError, AttributeError):
            raise self.error("has options that do not give the shapes of a function.") from None

    def forward(self, weights: Mapping[str, jax.Array], inputs: Sequence[Value], run: Run) -> Value:
        function, given = self.code.function, self.arguments(inputs)
        key = run.key() if run.training and self.code.draws else run.key_if_given()
        call = partial(function, run.training, frozen=run.frozen)
        if run.frozen:
            call = partial(with_frozen_state, function, run.frozen, run.training)
        if self.code.pin:
            call = partial(self.code.pin.call, run.training, call)
        if run.dtype != jnp.float32:
            call = partial(with_products_in, run.dtype, call)
        key = jax.random.key(0) if key is None else key
        result = call(dict(weights), given, key, jnp.asarray(run.step, jnp.int32))
        self._check_form(result)
        for slot, value in result.state.items():
            if slot not in run.frozen:
                run.update(slot, value)
        run.written.update(jax.lax.stop_gradient(result.written))
        checked_shape(function, result.output, len(jax.tree.leaves(given)[0]))
        return self.value(result.output, result.metrics, inputs)

    def _check_form(self, result: Result) -> None:
        function = self.code.function
        if result.metrics.keys() != self.extras.keys():
            raise ConfigError(
                f"{function.subject} must always give the same metrics, but gave "
                f"{list(self.extras)} at first and {list(result.metrics)} now."
            )
        changed = [
            f"metric {name!r}"
            for name, columns in result.metrics.items()
            if columns.shape[1:] != self.extras[name].shape
        ]
        if function.is_cost and _is_weighted(result.output) != isinstance(self, WeightedCost):
            changed.append("cost")
        if changed:
            raise ConfigError(
                f"{function.subject} must give its {changed[0]} with topology.weighted always or "
                "never, but does so only at times."
            )

    def arguments(self, inputs: Sequence[Value]) -> Any:
        """The inputs, as the function takes them."""
        return [*map(_dense, inputs), inputs[0].valid]

    def value(self, output: Any, metrics: Mapping[str, Any], inputs: Sequence[Value]) -> Value:
        """The function's output, as other layers take it."""
        return Value(
            output if self.code.function.is_cost else jnp.asarray(output, jnp.float32),
            extras=metrics,
        )


class WeightedCost(Custom, CostKind):
    """A cost whose normaliser is the sum of its weights. Its rows are their weighted sums."""

    def value(self, output: Any, metrics: Mapping[str, Any], inputs: Sequence[Value]) -> Value:
        return Value(output[:, :1], extras={**metrics, _WEIGHTS: output[:, 1]})

    def total(self, value: Value, run: Run) -> tuple[jax.Array, jax.Array]:
        return value.data.sum(), jnp.where(value.valid, value.extras[_WEIGHTS], 0).sum()


@layer_kind("custom_cost")
class CustomCost(Custom, CostKind):
    """A function of rows that gives each row's cost."""


@layer_kind("weighted_custom_cost")
class WeightedCustomCost(WeightedCost, CustomCost):
    """A function of rows that gives its cost with `topology.weighted`."""


@layer_kind("function")
class WholeModel(Custom):
    """A function of a dict of fields.

    With the option `steps`, its output has that input's lengths, as must those in `same_lengths`.
    The option `max_lengths` pairs inputs with the most steps that they may have, and
    `fine_lengths` lets the feeder pad them less.
    """

    rowwise = False

    def setup(self) -> Spec:
        shape, self._follows = super().setup().shape, self.options.get("steps")
        for at, most in self.options.get("max_lengths", ()):
            self.limit_length(at, most)
        for at in self.options.get("same_lengths", ()):
            self.pair_steps(self.options["steps"], at)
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
    """A loss that gives each sample's cost. Its slots are named as its parameters are."""


@layer_kind("weighted_function_cost")
class WeightedWholeModelCost(WeightedCost, WholeModelCost):
    """A loss that gives its cost with `topology.weighted`."""


def code_layer(
    conf: LayerConfig,
    inputs: Sequence[Layer],
    function: Function,
    probe: Probe,
    initial: Initial,
    attrs: Mapping[str, Param],
    reported_as: Mapping[str, str] | None = None,
    **options: Any,
) -> Layer:
    """The layer of a function, with an evaluator for each of its metrics.

    `reported_as` has the evaluators' names, where those differ from the metrics' own.
    """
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
    if function.is_cost and _is_weighted(probe.result.output):
        conf.type, described["shape"] = f"weighted_{conf.type}", (1,)
    if weighted := [name for name in metrics if _is_weighted(probe.result.metrics[name])]:
        described["weighted_metrics"] = weighted
    conf.options = json.dumps(described | options)
    made = finish(conf, inputs, conf.type, attrs)
    assert isinstance(made._kind, Custom)
    if type(made._kind) is WholeModel:
        note_prediction(function, probe)
        fed = {each.name for each in inputs}
        pin = Pin(function, probe.inputs, [False], [k for k in probe.inputs if k not in fed])
    else:
        pin = Pin(function, probe.inputs, [True, False])
    made._kind.code = Code(function, probe.draws, probe.safe_in_loop, pin)
    made._kind.initial = initial
    made._evaluators = [
        _evaluator(made, name, (reported_as or {}).get(name, name), name in weighted)
        for name in metrics
    ]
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


def _is_weighted(columns: Any) -> bool:
    return bool(columns.shape[1] == 2)


def _evaluator(cost: Layer, metric: str, name: str, is_weighted: bool) -> Evaluator:
    """An evaluator reads whole layers, so one picks the metric from the cost's extra outputs."""
    conf = start("addto", None, [cost])
    conf.inputs[0].input_layer_argument = metric
    mean = EvaluatorConfig(name=name, type="weighted_mean" if is_weighted else "sum")
    return Evaluator(mean, [finish(conf, [cost], "metric")])


def _dtype_as_fed(source: Layer) -> str | None:
    return source._kind.dtype if isinstance(source._kind, Data) else None


def _dense(value: Value) -> Any:
    return value.rows if isinstance(value.data, SparseRows) else value.data


def _field(value: Value) -> Any:
    if not value.levels:
        return _dense(value)
    return Padded(value.levels[0].to_padded(_dense(value)), value.levels[0].mask)
