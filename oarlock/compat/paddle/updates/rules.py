"""The arithmetic of an update: clip, apply the method, shrink, and add to the average.

`xp` is NumPy or jax.numpy. A function replaces entries of `buffers`, and edits no array.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from oarlock.base.checks import number, one_of, whole_number
from oarlock.base.errors import ConfigError
from oarlock.compat.paddle.updates import buffers as types
from oarlock.compat.paddle.updates.clock import Clock
from oarlock.compat.paddle.updates.schedules import schedule_of
from oarlock.proto import OptimizationConfig, ParameterConfig

Buffers = dict[int, Any]

VALUE, GRADIENT = types.PARAMETER_VALUE, types.PARAMETER_GRADIENT
_VELOCITY, _FACTOR = types.PARAMETER_MOMENTUM, types.PARAMETER_LEARNING_RATE
_SQUARES, _OTHER = types.PARAMETER_GRADIENT_SQURESUM, types.PARAMETER_GRADIENT_SQURESUM1
_SECOND, _PEAK = types.PARAMETER_SECOND_MOMENTUM, types.PARAMETER_WEIGHTED_INFINITY_NORM
_RECENT, _BLOCK, _EARLIER = types.PARAMETER_SUM1, types.PARAMETER_SUM2, types.PARAMETER_SUM3
_SHRUNK_AT = types.PARAMETER_UPDATE_TIME
MASK = types.NUM_PARAMETER_TYPES
"""A buffer that Paddle kept in the pruning hook: 1 for the values that stay, and else 0."""

# A float32 sum stops growing, so every so many updates it moves into a second one.
FOLD_EVERY = 16_384


class Numbers(NamedTuple):
    """What changes from one update to the next. The last three are 0 or 1."""

    rate: Any
    corrected_rate: Any
    plain_rate: Any
    step: Any
    in_pass: Any
    first: Any
    folds: Any
    ends_block: Any


class Traits(NamedTuple):
    """What a parameter's config says of its update.

    L1 and L2 shrink every `interval` batches. `pruned` is the share of values that stay zero.
    """

    multiplier: float
    momentum: float
    l2: float
    l1: float
    clip: float
    interval: int
    sparse: bool
    pruned: float

    @property
    def lazy(self) -> bool:
        """Whether its decay is put off, and later applied for several batches at once."""
        return bool(self.l1 or self.l2) and (self.sparse or self.interval > 1)


def pruning_mask(xp: Any, value: Any, share: float) -> Any:
    """1 for the values of the largest magnitude, and 0 for that `share` of them."""
    kept = int(np.float32(value.size) * (1 - np.float32(share)))  # Rounded as in Paddle.
    ranks = xp.argsort(xp.argsort(-xp.abs(value).ravel(), stable=True))
    return (ranks < kept).reshape(value.shape).astype(value.dtype)


def _adagrad(xp: Any, b: Buffers, g: Any, config: OptimizationConfig, n: Numbers) -> Any:
    b[_OTHER] = b[_OTHER] + g * g
    return 1 / xp.sqrt(b[_SQUARES] + b[_OTHER] + config.ada_epsilon)


def _decayed(squares: Any, g: Any, config: OptimizationConfig, n: Numbers) -> Any:
    return config.ada_rou * squares + (1 - config.ada_rou + n.first * config.ada_rou) * g * g


def _decayed_adagrad(xp: Any, b: Buffers, g: Any, config: OptimizationConfig, n: Numbers) -> Any:
    b[_SQUARES] = _decayed(b[_SQUARES], g, config, n)
    return 1 / xp.sqrt(b[_SQUARES] + config.ada_epsilon)


def _rmsprop(xp: Any, b: Buffers, g: Any, config: OptimizationConfig, n: Numbers) -> Any:
    b[_SQUARES] = _decayed(b[_SQUARES], g, config, n)
    b[_OTHER] = _running(b[_OTHER], g, config.ada_rou)
    # Under a steady gradient, rounding can take the variance below zero.
    return 1 / xp.sqrt(xp.maximum(b[_SQUARES] - b[_OTHER] ** 2, 0) + config.ada_epsilon)


def _adadelta(xp: Any, b: Buffers, g: Any, config: OptimizationConfig, n: Numbers) -> Any:
    b[_SQUARES] = _running(b[_SQUARES], g * g, config.ada_rou)
    factor = xp.sqrt((b[_OTHER] + config.ada_epsilon) / (b[_SQUARES] + config.ada_epsilon))
    b[_OTHER] = _running(b[_OTHER], (factor * g) ** 2, config.ada_rou)
    return factor


def _adam(xp: Any, b: Buffers, g: Any, config: OptimizationConfig, n: Numbers) -> Any:
    b[_SECOND] = _running(b[_SECOND], g * g, config.adam_beta2)
    return xp.sqrt(b[_SECOND]) + config.adam_epsilon


def _adamax(xp: Any, b: Buffers, g: Any, config: OptimizationConfig, n: Numbers) -> Any:
    b[_PEAK] = xp.maximum(config.adam_beta2 * b[_PEAK], xp.abs(g))
    # Paddle divides 0 by 0 where a gradient has always been zero.
    return xp.where(b[_PEAK] == 0, xp.inf, b[_PEAK])


def _running(mean: Any, latest: Any, keep: float) -> Any:
    return keep * mean + (1 - keep) * latest


class _Method(NamedTuple):
    """`scale` gives the factor of the gradient, or for Adam's family the divisor of its mean."""

    types: tuple[int, ...] = ()
    scale: Callable[[Any, Buffers, Any, OptimizationConfig, Numbers], Any] | None = None


_METHODS = {
    "momentum": _Method(),
    "sparse_momentum": _Method(),
    "torch_momentum": _Method(),
    "adagrad": _Method((_SQUARES, _OTHER, _FACTOR), _adagrad),
    "decayed_adagrad": _Method((_SQUARES, _FACTOR), _decayed_adagrad),
    "rmsprop": _Method((_OTHER, _SQUARES, _FACTOR), _rmsprop),
    "adadelta": _Method((_SQUARES, _OTHER, _FACTOR), _adadelta),
    "adam": _Method((_SECOND,), _adam),
    "adamax": _Method((_PEAK,), _adamax),
}
_ADAMS = ("adam", "adamax")
_UNSCHEDULED = ("adagrad", "adamax")


class Rule:
    """An OptimizationConfig, checked.

    Attributes:
        types: The buffers that its method uses, in Paddle's order.
    """

    def __init__(self, config: OptimizationConfig, momentum: float = 0, l2: float = 0) -> None:
        """`momentum` and `l2` serve the parameters whose configs give none."""
        self.config = OptimizationConfig()
        self.config.CopyFrom(config)
        self._momentum, self._l2 = momentum, l2
        one_of("algorithm", config.algorithm, ("sgd", "async_sgd"))
        self.method = one_of("learning_method", config.learning_method, _METHODS)
        for name in ("ada_rou", "adam_beta1", "adam_beta2"):
            number(name, getattr(config, name), least=0, below=1)
        for name in ("ada_epsilon", "adam_epsilon", "average_window"):
            number(name, getattr(config, name), least=0)
        whole_number("max_average_window", config.max_average_window)
        if config.shrink_parameter_value:
            raise ConfigError("oarlock does not run shrink_parameter_value. Remove it.")
        self._schedule = schedule_of(config)
        self.types = (VALUE, GRADIENT, _VELOCITY, *_METHODS[self.method].types)
        self.averages = config.average_window > 0

    def traits(self, config: ParameterConfig, *, alone: bool = False) -> Traits:
        """With `alone`, for an optimizer that sees whole buffers and no passes."""
        clip = config.gradient_clipping_threshold
        traits = Traits(
            config.learning_rate,
            config.momentum if config.HasField("momentum") else self._momentum,
            config.decay_rate if config.HasField("decay_rate") else self._l2,
            config.decay_rate_l1,
            clip if clip > 0 else self.config.gradient_clipping_threshold,
            1 if alone else config.num_batches_regularization,
            config.sparse_update and not alone,
            max((hook.sparsity_ratio for hook in config.update_hooks), default=0),
        )
        if problem := self._problem(traits, config, alone=alone):
            raise ConfigError(f"Parameter {config.name!r} has {problem}.")
        return traits

    def _problem(self, traits: Traits, config: ParameterConfig, *, alone: bool) -> str | None:
        for hook in config.update_hooks:
            if hook.type != "pruning" or not 0 <= hook.sparsity_ratio <= 1:
                return f"the hook {hook.type!r}, but only 'pruning' runs, with a ratio from 0 to 1"
        if traits.pruned and alone:
            return "a pruning hook, which a ParameterOptimizer does not run. Use a ParameterUpdater"
        if traits.l1 and traits.momentum:
            return "an L1 rate and a momentum, which Paddle's rules do not combine. Remove one"
        if traits.sparse and self.averages:
            return "sparse_update under a model average, which oarlock does not run. Remove one"
        moves_unseen_rows = self.method == "sparse_momentum" and traits.momentum
        if traits.sparse and (self.method in (*_ADAMS, "adadelta") or moves_unseen_rows):
            return f"sparse_update under {self.method}, which must see every row. Remove it"
        return None

    def ignores(self, traits: Traits) -> list[str]:
        """The settings that this method takes no notice of, as in Paddle."""
        ignored = []
        if self.method in _ADAMS and traits.l2 and not (traits.l1 or traits.lazy):
            ignored.append("L2 regularization")
        far = self._schedule(2**31, 2**31) if self.method in _UNSCHEDULED else None
        if far not in (None, self.config.learning_rate):
            ignored.append("the learning-rate schedule")
        return ignored

    def state_types(self, traits: Traits) -> tuple[int, ...]:
        """All that a parameter needs besides its value and its gradient."""
        sums = (_RECENT, _BLOCK, _EARLIER) if self.averages else ()
        return (*self.types[2:], *sums, *[_SHRUNK_AT] * traits.lazy, *[MASK] * bool(traits.pruned))

    def numbers(self, clock: Clock) -> Numbers:
        """Those of the update that `clock` is at."""
        config, step, plain = self.config, max(clock.step, 1), self.config.learning_rate
        scheduled = self.method not in _UNSCHEDULED
        rate = self._schedule(clock.samples, clock.pass_id) if scheduled else plain
        corrected = rate / (1 - config.adam_beta1**step) if self.method in _ADAMS else rate
        if self.method == "adam":
            corrected *= (1 - config.adam_beta2**step) ** 0.5
        flags = step == 1, step % FOLD_EVERY == 0, clock.block == 0
        return Numbers(rate, corrected, plain, clock.step, clock.in_pass, *map(float, flags))

    def update(self, xp: Any, b: Buffers, traits: Traits, n: Numbers) -> None:
        """A whole update."""
        self.descend(xp, b, traits, n)
        self.fold(b, n.folds)
        if self.averages:
            recent = b[_RECENT] + b[VALUE]
            b[_EARLIER] = xp.where(n.ends_block, b[_BLOCK] + recent, b[_EARLIER])
            b[_BLOCK] = (1 - n.ends_block) * (b[_BLOCK] + n.folds * recent)
            b[_RECENT] = (1 - n.ends_block) * (1 - n.folds) * recent

    def descend(self, xp: Any, b: Buffers, traits: Traits, n: Numbers) -> None:
        """The part of an update that changes the value."""
        g = xp.clip(b[GRADIENT], -traits.clip, traits.clip) if traits.clip > 0 else b[GRADIENT]
        g = g * b[MASK] if traits.pruned else g
        rate, scale = traits.multiplier * n.corrected_rate, _METHODS[self.method].scale
        factor = scale(xp, b, g, self.config, n) if scale else 1
        if self.method in _ADAMS:
            b[_VELOCITY] = _running(b[_VELOCITY], g, self.config.adam_beta1)
            b[VALUE] = b[VALUE] - rate * b[_VELOCITY] / factor
        else:
            if scale:
                b[_FACTOR] = factor
            elif self.method == "torch_momentum":
                factor = 1 - (1 - n.first) * traits.momentum
            if traits.l2 and not (traits.l1 or traits.lazy):
                g = g + traits.l2 * b[VALUE]
            b[_VELOCITY] = traits.momentum * b[_VELOCITY] - rate * factor * g
            b[VALUE] = b[VALUE] + b[_VELOCITY]
        if traits.lazy:
            self.catch_up(xp, b, traits, n, due=traits.sparse or n.in_pass % traits.interval == 0)
        elif traits.l1:
            self._shrink(xp, b, traits, n, 1)

    def fold(self, b: Buffers, now: Any = 1) -> None:
        """Move AdaGrad's recent squares into its older ones, if `now` is 1."""
        if self.method == "adagrad":
            b[_SQUARES], b[_OTHER] = b[_SQUARES] + now * b[_OTHER], (1 - now) * b[_OTHER]

    def catch_up(self, xp: Any, b: Buffers, traits: Traits, n: Numbers, due: Any = True) -> None:
        """Apply a lazy parameter's decay for the batches since it was last applied."""
        missed = due * (n.step - b[_SHRUNK_AT])
        self._shrink(xp, b, traits, n, missed)
        b[_SHRUNK_AT] = b[_SHRUNK_AT] + missed

    def _shrink(self, xp: Any, b: Buffers, traits: Traits, n: Numbers, batches: Any) -> None:
        rate = n.plain_rate if self.method in _ADAMS else n.rate
        rate = rate * traits.multiplier * batches * (b[_FACTOR] if _FACTOR in self.types else 1)
        magnitude = xp.maximum(xp.abs(b[VALUE]) - rate * traits.l1, 0)
        b[VALUE] = xp.sign(b[VALUE]) * magnitude / (1 + rate * traits.l2)

    def average(self, b: Buffers, clock: Clock) -> Any:
        """The averaged value, or without an average the value itself."""
        if not (self.averages and clock.step):
            return b[VALUE]
        return (b[_RECENT] + b[_BLOCK] + b[_EARLIER]) / (clock.block + clock.earlier_block)
