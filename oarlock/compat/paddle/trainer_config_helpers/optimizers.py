"""`settings`, and what it takes."""

from dataclasses import dataclass
from typing import Any

from oarlock.base.checks import describe, number
from oarlock.base.errors import ArgumentError
from oarlock.compat.paddle.trainer_config_helpers.attrs import hooks_of
from oarlock.compat.paddle.trainer_config_helpers.builder import current, fill, whole
from oarlock.compat.paddle.updates.rules import Rule
from oarlock.proto import OptimizationConfig

__all__ = [
    "AdaDeltaOptimizer",
    "AdaGradOptimizer",
    "AdamOptimizer",
    "AdamaxOptimizer",
    "DecayedAdaGradOptimizer",
    "L2Regularization",
    "ModelAverage",
    "MomentumOptimizer",
    "RMSPropOptimizer",
    "default_decay_rate",
    "default_device",
    "default_gradient_clipping_threshold",
    "default_initial_mean",
    "default_initial_std",
    "default_momentum",
    "default_num_batches_regularization",
    "default_update_hooks",
    "settings",
]

# Paddle's parser writes these out, although they have their defaults.
_ALWAYS_WRITTEN = """l1weight l2weight c1 backoff owlqn_steps max_backoff l2weight_zero_iter
    average_window ada_epsilon do_average_in_cpu ada_rou delta_add_rate shrink_parameter_value
    adam_beta1 adam_beta2 adam_epsilon async_lagged_grad_discard_ratio"""


class Method:
    """A learning method: fields of the OptimizationConfig, and the parameters' momentum."""

    fields: dict[str, Any]
    momentum: float | None = None


class MomentumOptimizer(Method):
    """Without a momentum, plain gradient descent."""

    def __init__(self, momentum: float | None = None, sparse: bool = False) -> None:
        self.fields = {"learning_method": "sparse_momentum" if sparse else "momentum"}
        self.momentum = momentum and number("momentum", momentum, least=0, below=1)


class AdamOptimizer(Method):
    """Adam."""

    def __init__(self, beta1: float = 0.9, beta2: float = 0.999, epsilon: float = 1e-8) -> None:
        self.fields = {"learning_method": "adam", "adam_epsilon": number("epsilon", epsilon)}
        self.fields |= _betas(beta1, beta2)


class AdamaxOptimizer(Method):
    """Adamax."""

    def __init__(self, beta1: float = 0.9, beta2: float = 0.999) -> None:
        self.fields = {"learning_method": "adamax", **_betas(beta1, beta2)}


def _betas(beta1: float, beta2: float) -> dict[str, float]:
    return {"adam_beta1": number("beta1", beta1), "adam_beta2": number("beta2", beta2)}


class AdaGradOptimizer(Method):
    """AdaGrad."""

    def __init__(self) -> None:
        self.fields = {"learning_method": "adagrad"}


class DecayingMethod(Method):
    """A method with a running mean of squares."""

    name: str

    def __init__(self, rho: float = 0.95, epsilon: float = 1e-6) -> None:
        self.fields = {"learning_method": self.name, "ada_rou": number("rho", rho)}
        self.fields["ada_epsilon"] = number("epsilon", epsilon)


class DecayedAdaGradOptimizer(DecayingMethod):
    """AdaGrad whose squares decay."""

    name = "decayed_adagrad"


class AdaDeltaOptimizer(DecayingMethod):
    """AdaDelta."""

    name = "adadelta"


class RMSPropOptimizer(DecayingMethod):
    """Centred RMSProp."""

    name = "rmsprop"


@dataclass(frozen=True)
class L2Regularization:
    """The L2 rate of the parameters that have none of their own."""

    rate: float


@dataclass(frozen=True)
class ModelAverage:
    """Average the weights over about the latest `average_window` share of the updates."""

    average_window: float
    max_average_window: int | None = None
    do_average_in_cpu: bool = False


def optimization(
    batch_size: int = 1,
    learning_rate: float = 1e-3,
    learning_rate_decay_a: float = 0,
    learning_rate_decay_b: float = 0,
    learning_rate_schedule: str = "poly",
    learning_rate_args: str = "",
    learning_method: Method | None = None,
    regularization: L2Regularization | None = None,
    is_async: bool = False,
    model_average: ModelAverage | None = None,
    gradient_clipping_threshold: float | None = None,
    async_lagged_grad_discard_ratio: float = 1.5,
) -> tuple[OptimizationConfig, dict[str, float]]:
    """The checked message, and the fields that go to the parameters."""
    for given, kind, example in (
        (learning_method, Method, "learning_method=AdamOptimizer()"),
        (regularization, L2Regularization, "regularization=L2Regularization(rate)"),
        (model_average, ModelAverage, "model_average=ModelAverage(0.5)"),
    ):
        if not isinstance(given, kind | None):
            raise ArgumentError(f"Write it as in {example}, and not as {describe(given)}.")
    method, config = learning_method or MomentumOptimizer(), OptimizationConfig()
    fill(config, **{field: getattr(config, field) for field in _ALWAYS_WRITTEN.split()})
    clip = gradient_clipping_threshold
    clip = clip and number("gradient_clipping_threshold", clip, least=0)
    fill(
        config,
        batch_size=whole("batch_size", batch_size),
        algorithm="async_sgd" if is_async else "sgd",
        learning_rate=number("learning_rate", learning_rate),
        learning_rate_decay_a=number("learning_rate_decay_a", learning_rate_decay_a),
        learning_rate_decay_b=number("learning_rate_decay_b", learning_rate_decay_b),
        learning_rate_schedule=str(learning_rate_schedule),
        learning_rate_args=str(learning_rate_args),
        gradient_clipping_threshold=clip,
        async_lagged_grad_discard_ratio=async_lagged_grad_discard_ratio,
        **method.fields,
    )
    if model_average is not None:
        config.average_window = number("average_window", model_average.average_window)
        config.do_average_in_cpu = bool(model_average.do_average_in_cpu)
        if model_average.max_average_window is not None:
            config.max_average_window = whole(
                "max_average_window", model_average.max_average_window
            )
    Rule(config)
    l2 = number("The L2 rate", regularization.rate, least=0) if regularization else None
    fields = {"momentum": method.momentum, "decay_rate": l2, "gradient_clipping_threshold": clip}
    return config, {name: value for name, value in fields.items() if value is not None}


def settings(batch_size: int, *args: Any, **kwargs: Any) -> None:
    """Set the update rule. Momentum, L2 and clipping reach the parameters made after this call."""
    config, defaults = optimization(batch_size, *args, **kwargs)
    current().config.opt_config.CopyFrom(config)
    current().defaults |= defaults


def _default(field: str) -> Any:
    def setter(val: float) -> None:
        current().defaults[field] = number(f"default_{field}", val)

    return setter


default_decay_rate = _default("decay_rate")
default_gradient_clipping_threshold = _default("gradient_clipping_threshold")
default_initial_mean = _default("initial_mean")
default_initial_std = _default("initial_std")
default_momentum = _default("momentum")


def default_device(val: int) -> None:
    """It is recorded in the layers and parameters made from now on, and changes nothing."""
    current().defaults["device"] = whole("default_device", val, -1)


def default_num_batches_regularization(val: int) -> None:
    """The parameters made from now on decay once in so many batches."""
    name = "num_batches_regularization"
    current().defaults[name] = whole(f"default_{name}", val)


def default_update_hooks(val: object) -> None:
    """The parameters made from now on get these hooks, unless they have their own."""
    current().hooks = hooks_of(val)
