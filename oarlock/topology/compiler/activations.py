"""What follows a layer's own work: its activation, dropout and error clipping."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp

from oarlock.backend.device import is_exporting
from oarlock.base.errors import choices
from oarlock.proto import LayerConfig
from oarlock.topology.compiler.saturation import with_residual
from oarlock.topology.compiler.values import Value, as_rows
from oarlock.topology.inputs.ragged import Level, along
from oarlock.topology.kinds.base import LayerKind, Run

Activation = Callable[[jax.Array], jax.Array]


def _clip_value_only(x: jax.Array, low: float, high: float) -> jax.Array:
    """Paddle takes an activation's derivative from its output, so the clip stops no gradient."""
    if is_exporting():
        return jnp.clip(x, low, high)
    inside = (low <= x) & (x <= high)
    beyond = jax.lax.stop_gradient(jnp.clip(x, low, high)) + _zero_with_unit_gradient(x)
    return jnp.where(inside, x, beyond)


def _zero_with_unit_gradient(x: jax.Array) -> jax.Array:
    finite = jnp.where(jnp.isfinite(x), x, 0)
    return finite - jax.lax.stop_gradient(finite)


def _softmax(x: jax.Array) -> jax.Array:
    return jax.nn.softmax(as_rows(x)).reshape(x.shape)


def _clipped_softmax(x: jax.Array) -> jax.Array:
    rows = as_rows(x)
    shifted = rows - jax.lax.stop_gradient(rows.max(axis=1, keepdims=True))
    return jax.nn.softmax(_clip_value_only(shifted, -64, 0)).reshape(x.shape)


ACTIVATIONS: dict[str, Activation] = {
    "linear": lambda x: x,
    "relu": jax.nn.relu,
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
    "softmax": _softmax,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "silu": jax.nn.silu,
    "elu": jax.nn.elu,
    "leaky_relu": jax.nn.leaky_relu,
    "stanh": lambda x: 1.7159 * jnp.tanh(x * (2 / 3)),
    "brelu": lambda x: jnp.where(x >= 24, 24, jax.nn.relu(x)),
    "softrelu": jax.nn.softplus,
    "softsign": jax.nn.soft_sign,
    "abs": lambda x: x * jnp.sign(x),  # jnp.abs has derivative 1 at 0, and Paddle's has 0.
    "square": jnp.square,
    "exponential": jnp.exp,
    "log": jnp.log,
    "sqrt": jnp.sqrt,
    "reciprocal": jnp.reciprocal,
}
ACTIVATION_NAMES = (*ACTIVATIONS, "sequence_softmax")
_SATURATING = ("sigmoid", "softmax", "tanh", "stanh")
_NOT_ALWAYS_FINITE = ("exponential", "log", "sqrt", "reciprocal")


def _sequence_softmax(x: jax.Array, level: Level) -> jax.Array:
    """Over the steps of each innermost sequence."""
    shifted = jnp.where(along(level.valid, x), x - level.spread(level.max(x)), 0)
    totals = jnp.where(along(level.valid, x), level.spread(level.sum(jnp.exp(shifted))), 1)
    return level.repadded(jnp.exp(shifted) / totals)


_CLIPPED_AS_IN_PADDLE: dict[str, Activation] = {
    "sigmoid": lambda x: jax.nn.sigmoid(_clip_value_only(x, -40, 13)),
    "softrelu": lambda x: jax.nn.softplus(_clip_value_only(x, -40, 40)),
    "softmax": _clipped_softmax,
}


def clips_in_paddle(activation: str) -> bool:
    """Whether Paddle's form of an activation clips its input."""
    return activation in _CLIPPED_AS_IN_PADDLE


def activation_of(conf: LayerConfig, name: str) -> Activation:
    """The function of rows that `name` stands for in this layer, where "" is linear."""
    clipped = clips_in_paddle(name) and not conf.unclipped_activation
    return (_CLIPPED_AS_IN_PADDLE if clipped else ACTIVATIONS)[name or "linear"]


def check_epilogue(kind: LayerKind) -> None:
    """Refuse an activation or a dropout rate that cannot be applied."""
    conf = kind.conf
    if not kind.applies_activation:
        return
    if conf.active_type and conf.active_type not in ACTIVATION_NAMES:
        raise kind.error(
            f"has the unknown activation {conf.active_type!r}. "
            f"{choices(conf.active_type, ACTIVATION_NAMES, most=30)}"
        )
    if conf.active_type == "softmax" and (kind.output.batch_axis or kind.output.size == 1):
        raise kind.error(
            "cannot take a softmax: that needs a batch-first output of two or more values a "
            'sample. For one probability, use act="sigmoid".'
        )
    if conf.active_type == "sequence_softmax" and not (kind.output.steps and kind.output.size == 1):
        raise kind.error(
            "cannot take a sequence_softmax: that needs a sequence of one value a step."
        )
    check_drop_rate(kind)


def check_drop_rate(kind: LayerKind) -> None:
    """Refuse a rate that is no share, or that would leave nothing."""
    if not 0 <= (rate := kind.conf.drop_rate) < 1:
        raise kind.error(f"has drop_rate {rate}, which must be at least 0 and below 1.")


def apply_epilogue(kind: LayerKind, value: Value, run: Run) -> Value:
    """Finish the output of `kind.forward`."""
    if not kind.applies_activation:
        return value
    conf, before = kind.conf, copy(run)
    result = _finished(conf, value, run)
    if result.data is value.data:
        return value
    if not (value.residual or conf.active_type in _SATURATING):
        return result
    return with_residual(result, lambda x: _finished(conf, x, copy(before)).data, [value])


def _finished(conf: LayerConfig, value: Value, run: Run) -> Value:
    name = conf.active_type or "linear"
    if name == "sequence_softmax":
        value = replace(value, data=_sequence_softmax(value.data, value.levels[-1]), logits=None)
    elif name != "linear":
        value = replace(value, residual_of=None)
        if value.levels and name in _NOT_ALWAYS_FINITE:
            value = value.map_rows(value.levels[-1].ones_if_empty)
        logits = (name, value.data) if name in ("softmax", "sigmoid") else None
        function = activation_of(conf, name)
        if name == "softmax":
            value = replace(value, data=function(value.data), logits=logits)
        else:
            value = replace(value.map_rows(function), logits=logits)
    return apply_extras(conf, value, run)


def apply_extras(conf: LayerConfig, value: Value, run: Run) -> Value:
    """The part after the activation, which `attr.Extra` sets: dropout and error clipping."""
    # A cost that went to the logits would bypass each of the following, so they drop the logits.
    keep = 1 - conf.drop_rate
    if keep < 1 and run.training:
        kept = jax.random.bernoulli(run.key(), jnp.float32(keep), value.data.shape)
        scaled = value.data / keep if conf.inverted_dropout else value.data
        value = replace(value, data=jnp.where(kept, scaled, 0), logits=None)
    elif keep < 1 and not conf.inverted_dropout:
        value = replace(value, data=value.data * keep, logits=None)
    if conf.error_clipping_threshold > 0 and run.training:
        data = _clip_gradient(value.data, conf.error_clipping_threshold)
        value = replace(value, data=data, logits=None)
    return value


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def _clip_gradient(x: jax.Array, threshold: float) -> jax.Array:
    return x


_clip_gradient.defvjp(
    lambda x, threshold: (x, None),
    lambda threshold, _, gradient: (jnp.clip(gradient, -threshold, threshold),),
)
