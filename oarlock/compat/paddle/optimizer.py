"""Paddle's seven update rules as update equations, under the names of its v2 API.

Paddle's rates were tuned for summed gradients, so with them `SGDTrainer` sums a batch's. Each
rule also takes the keywords of a config's `settings`, such as `learning_rate` and `regularization`.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock.base.checks import describe
from oarlock.base.errors import ArgumentError
from oarlock.compat.paddle.trainer_config_helpers import optimizers as methods
from oarlock.compat.paddle.trainer_config_helpers.optimizers import L2Regularization, ModelAverage
from oarlock.compat.paddle.updates.compiled import CompiledRule
from oarlock.compat.paddle.updates.rules import VALUE, Rule
from oarlock.parameters import IParameterPool, ParameterPool
from oarlock.parameters.pool import store_of
from oarlock.proto import ModelConfig, OptimizationConfig, ParameterConfig
from oarlock.topology.compiler.graph import DataTypes
from oarlock.trainer.optimizer.base import MakesRule
from oarlock.trainer.sgd import SGDTrainer, session_of

if TYPE_CHECKING:
    from oarlock.compat.paddle.swig_paddle import ParameterUpdater

__all__ = [
    "AdaDelta",
    "AdaGrad",
    "Adam",
    "Adamax",
    "DecayedAdaGrad",
    "L2Regularization",
    "ModelAverage",
    "Momentum",
    "Optimizer",
    "RMSProp",
    "averaged_parameters",
]


class Optimizer(MakesRule):
    """The rule of an OptimizationConfig, such as `parse_config(path).opt_config`."""

    _reduction, _runs_hooks = "sum", True

    def __init__(self, opt_config: OptimizationConfig) -> None:
        if not isinstance(opt_config, OptimizationConfig):
            raise ArgumentError(
                f"opt_config must be an OptimizationConfig message, got {describe(opt_config)}."
            )
        self._rule = Rule(opt_config)

    def enable_types(self) -> list[int]:
        """The types of the buffers that a `GradientMachine` needs for this rule."""
        return list(self._rule.types)

    def create_local_updater(self) -> "ParameterUpdater":
        """A new updater, which applies this rule to the machine that its `init` is given."""
        # The step-by-step API is built on this module.
        from oarlock.compat.paddle.swig_paddle import OptimizationConfig, ParameterUpdater

        updater = ParameterUpdater(OptimizationConfig(self._rule.config))
        updater._rule = self._rule
        return updater

    def _set(self, method: methods.Method, settings: dict[str, Any]) -> None:
        config, defaults = methods.optimization(learning_method=method, **settings)
        self._rule = Rule(config, defaults.get("momentum", 0), defaults.get("decay_rate", 0))

    def _make_rule(self, configs: Sequence[ParameterConfig]) -> CompiledRule:
        return CompiledRule(configs, self._rule)

    def _settings(self) -> object:
        return self._rule.config.SerializePartialToString(), self._rule._momentum, self._rule._l2

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            raise ArgumentError(
                f"Paddle's rules are fixed once made, so setting {name!r} would change nothing. "
                "Use a learning_rate_schedule, or a rule from oarlock.trainer.optimizer."
            )
        super().__setattr__(name, value)


class Momentum(Optimizer):
    """Paddle's SGD with momentum: `m = momentum * m - lr * (g + l2 * w)`, then `w += m`.

    `g` is the sum of the batch's gradients, and not their mean.

    Args:
        momentum: The decay of `m`, for each parameter whose own is 0.
        sparse: Paddle's choice of its method `sparse_momentum`.
        **settings: The keywords of a config's `settings`, such as `learning_rate` for `lr`, and
            `regularization` for `l2`.

    Example:
        >>> from oarlock.compat.paddle import v2 as paddle
        >>> l2 = paddle.optimizer.L2Regularization(rate=1e-4)
        >>> rule = paddle.optimizer.Momentum(0.9, learning_rate=0.001, regularization=l2)
    """

    def __init__(self, momentum: float | None = None, sparse: bool = False, **settings: Any):
        self._set(methods.MomentumOptimizer(momentum, sparse), settings)


class Adam(Optimizer):
    """Adam with epsilon added before the bias correction. It ignores L2 decay."""

    def __init__(
        self, beta1: float = 0.9, beta2: float = 0.999, epsilon: float = 1e-8, **settings: Any
    ):
        self._set(methods.AdamOptimizer(beta1, beta2, epsilon), settings)


class Adamax(Optimizer):
    """Adamax with no epsilon. It ignores L2 decay and the schedule."""

    def __init__(self, beta1: float = 0.9, beta2: float = 0.999, **settings: Any):
        self._set(methods.AdamaxOptimizer(beta1, beta2), settings)


class AdaGrad(Optimizer):
    """Momentum's step over the root of the summed squares. It ignores the schedule."""

    def __init__(self, **settings: Any):
        self._set(methods.AdaGradOptimizer(), settings)


class _Decaying(Optimizer):
    _method: type[methods.DecayingMethod]

    def __init__(self, rho: float = 0.95, epsilon: float = 1e-6, **settings: Any):
        self._set(self._method(rho, epsilon), settings)


class DecayedAdaGrad(_Decaying):
    """Momentum's step over the root of a running mean of squares, which starts at the first."""

    _method = methods.DecayedAdaGradOptimizer


class RMSProp(_Decaying):
    """As DecayedAdaGrad, less the square of the gradient's running mean."""

    _method = methods.RMSPropOptimizer


class AdaDelta(_Decaying):
    """Momentum's step times AdaDelta's ratio. The learning rate still multiplies it."""

    _method = methods.AdaDeltaOptimizer


def averaged_parameters(
    trainer: SGDTrainer,
    topology: ModelConfig,
    parameters: IParameterPool,
    data_types: DataTypes | None = None,
) -> ParameterPool:
    """A copy of the pool, with the averages that the trainer's `model_average` has gathered.

    Without one, it has the latest values.
    """
    session, store = session_of(trainer, topology, parameters, data_types), store_of(parameters)
    rule = session.rules[0].unwrapped
    if len(session.rules) > 1 or not isinstance(rule, CompiledRule):
        raise ArgumentError("averaged_parameters needs a trainer with one of Paddle's rules.")
    arrays = {name: store.read(name) for name in store.names()}
    clock = rule.clocks[session.clock.steps]
    for name, buffers in rule.get_buffers(session).items():
        arrays[name] = np.asarray(rule.method.average({VALUE: arrays[name], **buffers}, clock))
    return ParameterPool(arrays)
