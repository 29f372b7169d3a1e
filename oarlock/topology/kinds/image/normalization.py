"""Batch normalization and response normalization."""

from collections.abc import Mapping, Sequence
from functools import reduce

import jax
import jax.numpy as jnp

from oarlock.backend.device import is_exporting
from oarlock.base.checks import number, whole_number
from oarlock.topology.attr import Extra, Param
from oarlock.topology.builder.node import Layer, finish, one_layer, start
from oarlock.topology.compiler.values import Spec, Value
from oarlock.topology.kinds.base import BIAS, LayerKind, Run, Weight, layer_kind
from oarlock.topology.kinds.image.geometry import image_for_builder, image_input, y_and_x
from oarlock.topology.kinds.image.windows import Windows
from oarlock.topology.kinds.moving_statistics import MovingStatisticsKind

__all__ = ["batch_norm", "img_cmrnorm"]

_SCALE, _MEAN, _VARIANCE = "w0", "w1", "w2"
_LONGEST_UNROLLED_WINDOW = 15


def batch_norm(
    input: Layer,
    act: str | None = None,
    name: str | None = None,
    *,
    moving_average_fraction: float = 0.9,
    epsilon: float = 1e-5,
    use_global_stats: bool | None = None,
    num_channels: int | None = None,
    param_attr: Param | None = None,
    bias_attr: Param | bool | None = None,
    layer_attr: Extra | None = None,
) -> Layer:
    """Normalize each channel of an image, or each column of a flat input; then scale and shift.

    Training uses the batch's statistics, and testing their moving averages. `use_global_stats=True`
    uses the averages in both modes and never changes them, as does a layer whose averages the
    trainer has frozen. False uses the batch's statistics in both modes. A single row has no
    statistics of its own, so it always gets the averages, and leaves them alone.

    The parameters are `w0` (scale), `w1` (moving mean), `w2` (moving variance) and `wbias`.

    Example:
        hidden = layer.batch_norm(layer.fc(x, 64, bias_attr=False), act="relu")
    """
    # Paddle names one parameter for each input, so it lists this input three times.
    inputs = [one_layer(input)] * 3
    conf = start("batch_norm", name, inputs, act, layer_attr)
    image = conf.inputs[0].image_conf
    if len(input.shape) != 3 and num_channels is None:
        image.channels, image.img_size_y, image.img_size = input.size, 1, 1
    else:
        geometry = image_for_builder(conf, input, num_channels)
        image.channels, image.img_size_y, image.img_size = geometry
    conf.moving_average_fraction = number(
        "moving_average_fraction", moving_average_fraction, least=0, most=1
    )
    conf.epsilon = number("epsilon", epsilon, above=0)
    conf.single_row_uses_averages = True
    if use_global_stats is not None:
        conf.use_global_stats = conf.frozen_statistics = bool(use_global_stats)
    return finish(conf, inputs, "batch_norm", {_SCALE: param_attr}, bias_attr)


@layer_kind("batch_norm", "cudnn_batch_norm")
class BatchNorm(MovingStatisticsKind):
    """y = scale * (x - mean) / sqrt(variance + epsilon) + bias. Both variances are biased."""

    def setup(self) -> Spec:
        self.expect_inputs(3)
        spec = self.real_input(0)
        image = self.conf.inputs[0].image_conf
        self.channels = channels = image.channels
        if not channels or spec.size % channels:
            raise self.error(f"has {channels} channels, but its input has shape {spec.shape}.")
        self.weights[_SCALE] = Weight((1, channels), mean=1)
        self.weights[_MEAN] = Weight((1, channels), is_state=True)
        self.weights[_VARIANCE] = Weight((1, channels), mean=1, is_state=True)
        if self.conf.bias_parameter_name:
            self.weights[BIAS] = Weight((1, channels))
        recorded = Spec((channels, *y_and_x(image, "img_size_y", "img_size")))
        names_an_image = len(spec.shape) == 1 and channels < spec.size == recorded.size
        return recorded if names_an_image else Spec(spec.shape)

    def forward(self, weights: Mapping[str, jax.Array], inputs: Sequence[Value], run: Run) -> Value:
        conf, input = self.conf, inputs[0]
        count, pixels = len(input.data), self.output.size // self.channels
        shape = self.output.shape
        # An image keeps its axes, and so whatever layout the layer before gave it.
        is_image = shape[:-2] == (self.channels,) and not input.levels
        x = input.data.reshape(count, *(shape if is_image else (self.channels, pixels)))
        others = (0, *range(2, x.ndim))
        per_channel = {slot: jnp.expand_dims(each[0], others) for slot, each in weights.items()}
        scale, mean, variance = (per_channel[slot] for slot in (_SCALE, _MEAN, _VARIANCE))
        learns = self.learns_statistics(run.frozen)
        from_batch = (run.training and learns) or self.tests_on_the_batch
        from_batch &= not (conf.frozen_statistics or (not input.levels and self.is_single(count)))
        # How many rows of a sequence are real is known only when it runs.
        single = self.is_single(input.valid.sum()) if input.levels or is_exporting() else False
        if from_batch:
            own_mean = _mean(x, others, input)
            # Centring first keeps the variance accurate where the mean is large.
            own_variance = _mean(jnp.square(x - own_mean), others, input)
            mean = jnp.where(single, mean, own_mean)
            variance = jnp.where(single, variance, own_variance)
        y = (x - mean) * (scale * jax.lax.rsqrt(variance + conf.epsilon))
        if from_batch and learns:
            kept, moves = conf.moving_average_fraction, input.valid[0] & jnp.logical_not(single)
            for slot, statistic in ((_MEAN, mean), (_VARIANCE, variance)):
                moved = kept * weights[slot] + (1 - kept) * statistic.reshape(1, -1)
                run.update(slot, jnp.where(moves, moved, weights[slot]))
        if BIAS in per_channel:
            y += per_channel[BIAS]
        return Value(y.reshape(count, *shape))


def _mean(x: jax.Array, axes: tuple[int, ...], input: Value) -> jax.Array:
    """Over the real rows and the pixels. Sequences come as [rows, channels, pixels]."""
    if not input.levels:
        return x.mean(axes, keepdims=True)
    total = jnp.where(input.valid[:, None, None], x, 0).sum(axes, keepdims=True)
    return total / (jnp.maximum(input.valid.sum(), 1).astype(x.dtype) * x.shape[2])


def img_cmrnorm(
    input: Layer,
    size: int,
    scale: float = 0.0128,
    power: float = 0.75,
    name: str | None = None,
    *,
    num_channels: int | None = None,
) -> Layer:
    """Response normalization: `x * (1 + scale / size * s) ** -power`.

    `s` is the sum of squares over `size` neighbouring channels.
    """
    inputs = [one_layer(input)]
    conf = start("norm", name, inputs)
    norm = conf.inputs[0].norm_conf
    norm.norm_type = "cmrnorm-projection"
    norm.channels, norm.img_size_y, norm.img_size = image_for_builder(conf, input, num_channels)
    norm.output_y, norm.output_x = norm.img_size_y, norm.img_size
    norm.size = whole_number("size", size, most=2**31 - 1)
    norm.scale = number("scale", scale, least=0) / size
    norm.pow = number("power", power)
    return finish(conf, inputs, "crmnorm")


@layer_kind("norm")
class ResponseNorm(LayerKind):
    """The window of channel c starts at c - (size - 1) // 2, and is cut to the real channels."""

    applies_activation = False

    def setup(self) -> Spec:
        self.expect_inputs(1)
        self.norm = norm = self.conf.inputs[0].norm_conf
        if norm.norm_type != "cmrnorm-projection" or norm.size < 1:
            raise self.error(
                f"has norm_type {norm.norm_type!r} and size {norm.size}. It needs "
                "'cmrnorm-projection' and a size of at least 1."
            )
        return Spec(image_input(self, 0, (norm.channels, *y_and_x(norm, "img_size_y", "img_size"))))

    def forward(self, weights: Mapping[str, jax.Array], inputs: Sequence[Value], run: Run) -> Value:
        size, shape = self.norm.size, self.output.shape
        x = inputs[0].data.reshape(len(inputs[0].data), *shape)
        if size <= _LONGEST_UNROLLED_WINDOW:
            taps = Windows(shape[0], size, 1, (size - 1) // 2, shape[0]).taps(x * x, 1, 0)
            squares = reduce(jnp.add, taps)
        else:
            window, padding = (
                (1, size, 1, 1),
                [(0, 0), ((size - 1) // 2, size // 2), (0, 0), (0, 0)],
            )
            squares = jax.lax.reduce_window(x * x, 0.0, jax.lax.add, window, (1,) * 4, padding)
        return Value(x * (1 + self.norm.scale * squares) ** -self.norm.pow)
