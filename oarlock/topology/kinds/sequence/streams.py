"""Layers whose state runs on from batch to batch: summed statistics, and an LSTM over streams."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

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

__all__ = ["stream_lstm", "summed_batch_norm"]

Weights = Mapping[str, jax.Array]
Pair = tuple[jax.Array, jax.Array]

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
        conf, turned = self.conf, inputs[0].samples_last
        given = inputs[0].data if turned is None else turned
        x = given.reshape(len(given) if turned is None else 1, self.channels, -1)
        means, variances, count = (weights[slot] for slot in SUMS)
        learns = self.learns_statistics(run.frozen)
        from_batch = (run.training and learns) or self.tests_on_the_batch
        share = jnp.where(count == 0, 0, 1 / count)
        mean, variance = means * share, variances * share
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
                run.update(slot, conf.moving_average_fraction * weights[slot] + latest)
        y = ((x - mean) * jax.lax.rsqrt(variance + conf.epsilon)).reshape(given.shape)
        return Value(y) if turned is None else Value.from_samples_last(y)


def _moments(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    mean = x.mean(axis=(0, 2), keepdims=True)
    return mean, jnp.square(x - mean).mean(axis=(0, 2), keepdims=True)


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


@layer_kind("stream_lstm")
class StreamLSTM(ArrayKind):
    """Of its inputs, an odd number has the static one, and four or more the initial state."""

    def setup(self) -> Spec:
        self.expect_inputs(2, 5)
        self.refuse_sequences()
        size, count = self.settings.size, len(self.inputs)
        self.positive(size=size)
        shapes = [self.real_input(at).shape for at in range(count)]
        self.has_static, self.carries = count % 2 == 1, count < 4
        if len(shapes[1]) != 1 or any(shape[:1] != shapes[1] for shape in shapes):
            raise self.error(
                f"needs one number of streams on axis 1 of all inputs, and no further axis in its "
                f"{self.input_name(1)}, but their rows have the shapes {shapes}."
            )
        state = Spec((*shapes[1], size))
        if not self.carries and set(shapes[-2:]) != {state.shape}:
            raise self.error(f"needs an initial state of shape {state.shape}: {shapes[-2:]}.")
        widths = [math.prod(shapes[0][1:]), size]
        widths += [math.prod(shapes[2][1:])] if self.has_static else []
        for at, width in enumerate(widths):
            self.weights[f"w{at}"] = Weight((4 * size, width), std=width**-0.5)
        self.weights[BIAS] = Weight((1, 4 * size))
        if self.carries:
            self.weights.update(dict.fromkeys(CARRIED, Weight(state.shape, is_state=True)))
        self.extras.update(dict.fromkeys(CARRIED, state))
        return state

    def forward(self, weights: Weights, inputs: Sequence[Value], run: Run) -> Value:
        def projected(at: int) -> jax.Array:
            x: jax.Array = inputs[at].data
            return x.reshape(*x.shape[:2], -1) @ weights[f"w{at}"].T

        def step(state: Pair, given: Pair) -> tuple[Pair, jax.Array]:
            (h, c), (z, continues) = state, given
            i, f, o, g = jnp.split(z + (continues * h) @ weights["w1"].T, 4, axis=1)
            c = continues * jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
            return (h, c), h

        z = projected(0) + weights[BIAS][None]
        if self.has_static:
            z += projected(2)
        continues = jax.lax.stop_gradient(inputs[1].data)[:, :, None]
        if self.carries:
            h, c = (weights[slot] for slot in CARRIED)
        else:
            h, c = (each.data.reshape(self.output.shape) for each in inputs[-2:])
        last, outputs = jax.lax.scan(step, (h, c), (z, continues))
        extras = {slot: each[None] for slot, each in zip(CARRIED, last, strict=True)}
        for slot in CARRIED if self.carries else ():
            run.update(slot, extras[slot][0])
        return Value(outputs, extras=extras)
