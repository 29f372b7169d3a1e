"""Layers whose state runs on from batch to batch: summed statistics, and recurrent streams."""

import math
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from oarlock.backend.device import is_exporting
from oarlock.base.checks import number
from oarlock.topology.attr import Param
from oarlock.topology.builder.node import Layer, finish, layers, one_layer, start
from oarlock.topology.compiler.values import Spec, Value
from oarlock.topology.kinds.array.base import ArrayKind, with_settings
from oarlock.topology.kinds.base import BIAS, Run, Weight, layer_kind
from oarlock.topology.kinds.moving_statistics import MovingStatisticsKind

__all__ = ["stream_lstm", "stream_rnn", "summed_batch_norm"]

Weights = Mapping[str, jax.Array]
State = tuple[jax.Array, ...]

SUMS = ("means", "variances", "count")
CARRIED = ("h", "c")


def summed_batch_norm(
    input: Layer,
    name: str | None = None,
    *,
    moving_average_fraction: float = 0.999,
    epsilon: float = 1e-5,
    use_global_stats: bool | None = None,
) -> Layer:
    """Caffe's batch normalization along axis 1, with no scale or shift. See `batch_norm`.

    Its parameters are decayed sums that start at 0: `means`, unbiased `variances`, and `count`.
    """
    return summed_norm_layer(input, name, moving_average_fraction, epsilon, use_global_stats)


def summed_norm_layer(
    input: Layer,
    name: str | None,
    moving_average_fraction: float,
    epsilon: float,
    use_global_stats: bool | None,
    *,
    as_caffe: bool = False,
) -> Layer:
    """`summed_batch_norm`. With `as_caffe`, even a single row is normalized by itself."""
    inputs = [one_layer(input)]
    conf = start("summed_batch_norm", name, inputs)
    conf.moving_average_fraction = number("moving_average_fraction", moving_average_fraction)
    conf.epsilon = number("epsilon", epsilon, least=0)
    if not as_caffe:
        conf.single_row_uses_averages = True
    if use_global_stats is not None:
        conf.use_global_stats = bool(use_global_stats)
    return finish(conf, inputs, "summed_batch_norm")


@layer_kind("summed_batch_norm")
class SummedBatchNorm(ArrayKind, MovingStatisticsKind):
    """y = (x - mean) / sqrt(variance + epsilon)."""

    def setup(self) -> Spec:
        self.expect_inputs(1)
        self.refuse_sequences()
        shape = self.real_input(0).shape
        self.channels = math.prod(shape[:1])
        for slot, size in zip(SUMS, (self.channels, self.channels, 1), strict=True):
            self.weights[slot] = Weight((1, size, 1), is_state=True)
        return Spec(shape)

    def learns_statistics(self, frozen: Collection[str]) -> bool:
        return not self.conf.use_global_stats and super().learns_statistics(frozen)

    def forward(self, weights: Weights, inputs: Sequence[Value], run: Run) -> Value:
        conf, given = self.conf, inputs[0].data
        # An image keeps its axes, and so whatever layout the layer before gave it.
        x = given if given.ndim > 2 else given.reshape(len(given), self.channels, -1)
        means, variances, count = (weights[slot] for slot in SUMS)
        learns = self.learns_statistics(run.frozen)
        from_batch = (run.training and learns) or self.tests_on_the_batch
        share = jnp.where(count == 0, 0, 1 / count)
        mean, variance = (
            (each * share).reshape(1, -1, *[1] * (x.ndim - 2)) for each in (means, variances)
        )
        if from_batch and is_exporting():
            # How many rows there are is known only when it runs.
            single, (own_mean, own_variance) = self.is_single(inputs[0].valid.sum()), _moments(x)
            mean = jnp.where(single, mean, own_mean)
            variance = jnp.where(single, variance, own_variance)
        elif from_batch and not self.is_single(len(inputs[0].data)):
            mean, variance = _moments(x)
            values = x.size // self.channels
            unbiased = variance * (values / max(values - 1, 1))
            latests: tuple[Any, ...] = mean, unbiased, 1
            for slot, latest in zip(SUMS, latests, strict=True) if learns else ():
                run.update(
                    slot,
                    conf.moving_average_fraction * weights[slot] + jnp.ravel(latest)[None, :, None],
                )
        y = ((x - mean) * jax.lax.rsqrt(variance + conf.epsilon)).reshape(given.shape)
        return Value(y)


def _moments(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    others = (0, *range(2, x.ndim))
    mean = x.mean(others, keepdims=True)
    return mean, jnp.square(x - mean).mean(others, keepdims=True)


def stream_lstm(
    input: Layer,
    continues: Layer,
    size: int,
    name: str | None = None,
    *,
    static: Layer | None = None,
    initial: tuple[Layer, Layer] | None = None,
    param_attr: Param | None = None,
    bias_attr: Param | None = None,
) -> Layer:
    """Caffe's LSTM. The batch's rows are the steps in time, and axis 1 has independent streams.

    `continues` is 0 where a stream starts afresh, and 1 elsewhere. The state runs on into the next
    batch, unless `initial` gives h and c. Those and `static`, which joins every step, are one row.
    The last h and c are the extra outputs "h" and "c". The weights are `w0` [4 * size, inputs],
    `w1` [4 * size, size] and `w2` for `static`, with the gates in the order i, f, o, g.
    """
    optional = [*([] if static is None else [static]), *(initial or ())]
    inputs = layers([input, continues, *optional])
    conf = with_settings(start("stream_lstm", name, inputs), size=size)
    return finish(conf, inputs, "stream_lstm", {"w0": param_attr}, bias_attr or None)


def stream_rnn(
    input: Layer,
    continues: Layer,
    size: int,
    name: str | None = None,
    *,
    static: Layer | None = None,
    initial: Layer | None = None,
    param_attr: Param | None = None,
    bias_attr: Param | None = None,
) -> Layer:
    """`h = tanh(w0 x + w1 h + bias)`, over steps and streams as in `stream_lstm`.

    `initial` is one row with the first h, and the last h is the extra output "h". The weights are
    `w0` [size, inputs], `w1` [size, size] and `w2` for `static`.
    """
    inputs = layers([input, continues, *(each for each in (static, initial) if each is not None)])
    function = "carried" if initial is None else "given"
    conf = with_settings(start("stream_rnn", name, inputs), size=size, function=function)
    return finish(conf, inputs, "stream_rnn", {"w0": param_attr}, bias_attr or None)


class _Streams(ArrayKind):
    """Its inputs are the steps, where they continue, any static one, and any initial state."""

    gates: ClassVar[int]
    carried: ClassVar[tuple[str, ...]]

    @abstractmethod
    def is_given_state(self) -> bool:
        """Whether its last inputs are the initial state."""

    @abstractmethod
    def cell(self, z: jax.Array, continues: jax.Array, state: State) -> State:
        """The next state, h first, from the gates' summed inputs."""

    def setup(self) -> Spec:
        given = len(self.carried) * self.is_given_state()
        self.expect_inputs(2 + given, 3 + given)
        self.refuse_sequences()
        size, count = self.settings.size, len(self.inputs)
        self.positive(size=size)
        shapes = [self.real_input(at).shape for at in range(count)]
        self.has_static, self.carries = count == 3 + given, not given
        if len(shapes[1]) != 1 or any(shape[:1] != shapes[1] for shape in shapes):
            raise self.error(
                f"needs one number of streams on axis 1 of all inputs, and no further axis in its "
                f"{self.input_name(1)}, but their rows have the shapes {shapes}."
            )
        state = Spec((*shapes[1], size))
        if given and set(shapes[-given:]) != {state.shape}:
            raise self.error(f"needs an initial state of shape {state.shape}: {shapes[-given:]}.")
        widths = [math.prod(shapes[0][1:]), size]
        widths += [math.prod(shapes[2][1:])] if self.has_static else []
        for at, width in enumerate(widths):
            self.weights[f"w{at}"] = Weight((self.gates * size, width), std=width**-0.5)
        self.weights[BIAS] = Weight((1, self.gates * size))
        if self.carries:
            self.weights.update(dict.fromkeys(self.carried, Weight(state.shape, is_state=True)))
        self.extras.update(dict.fromkeys(self.carried, state))
        return state

    def forward(self, weights: Weights, inputs: Sequence[Value], run: Run) -> Value:
        def projected(at: int) -> jax.Array:
            x: jax.Array = inputs[at].data
            return x.reshape(*x.shape[:2], -1) @ weights[f"w{at}"].T

        def step(state: State, given: State) -> tuple[State, jax.Array]:
            z, continues = given
            state = self.cell(z + (continues * state[0]) @ weights["w1"].T, continues, state)
            return state, state[0]

        z = projected(0) + weights[BIAS][None]
        if self.has_static:
            z += projected(2)
        continues = jax.lax.stop_gradient(inputs[1].data)[:, :, None]
        if self.carries:
            first = [weights[slot] for slot in self.carried]
        else:
            first = [each.data.reshape(self.output.shape) for each in inputs[-len(self.carried) :]]
        last, outputs = jax.lax.scan(step, tuple(first), (z, continues))
        extras = {slot: each[None] for slot, each in zip(self.carried, last, strict=True)}
        for slot in self.carried if self.carries else ():
            run.update(slot, extras[slot][0])
        return Value(outputs, extras=extras)


@layer_kind("stream_lstm")
class StreamLSTM(_Streams):
    """Four inputs or more include the initial state."""

    gates, carried = 4, CARRIED

    def is_given_state(self) -> bool:
        return len(self.inputs) >= 4

    def cell(self, z: jax.Array, continues: jax.Array, state: State) -> State:
        i, f, o, g = jnp.split(z, 4, axis=1)
        c = continues * jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        return jax.nn.sigmoid(o) * jnp.tanh(c), c


@layer_kind("stream_rnn")
class StreamRNN(_Streams):
    """Its `function` says whether the state is "carried" or "given"."""

    gates, carried = 1, CARRIED[:1]

    def is_given_state(self) -> bool:
        return self.chosen({"carried": False, "given": True})

    def cell(self, z: jax.Array, continues: jax.Array, state: State) -> State:
        return (jnp.tanh(z),)
