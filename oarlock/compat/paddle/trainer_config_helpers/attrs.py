"""Activations, poolings, and the attributes of parameters and layers."""

from collections.abc import Callable
from typing import Any, ClassVar

from oarlock.base.checks import describe, number, one_of
from oarlock.base.errors import ArgumentError
from oarlock.proto.parameter_config_pb2 import ParameterUpdaterHookConfig
from oarlock.topology.attr import Extra, Param

__all__ = [
    "AbsActivation",
    "AggregateLevel",
    "AvgPooling",
    "BReluActivation",
    "BaseActivation",
    "BasePoolingType",
    "CudnnAvgPooling",
    "CudnnMaxPooling",
    "ExpActivation",
    "ExpandLevel",
    "ExtraAttr",
    "ExtraLayerAttribute",
    "HookAttr",
    "HookAttribute",
    "IdentityActivation",
    "LinearActivation",
    "LogActivation",
    "MaxPooling",
    "MaxWithMaskPooling",
    "ParamAttr",
    "ParameterAttribute",
    "ReciprocalActivation",
    "ReluActivation",
    "STanhActivation",
    "SequenceSoftmaxActivation",
    "SigmoidActivation",
    "SoftReluActivation",
    "SoftSignActivation",
    "SoftmaxActivation",
    "SqrtActivation",
    "SquareActivation",
    "SquareRootNPooling",
    "SumPooling",
    "TanhActivation",
]


class BaseActivation:
    """An activation function, for a layer's `act`. `name` is what its `active_type` holds.

    Example:
        >>> from oarlock.compat.paddle import v2 as paddle
        >>> x = paddle.layer.data("x", paddle.data_type.dense_vector(3))
        >>> line = paddle.layer.fc(x, 1, paddle.activation.Linear(), name="line")
        >>> hidden = paddle.layer.fc(x, 8, act=paddle.activation.Relu())
    """

    name = ""


def _activation(title: str, name: str) -> type[BaseActivation]:
    members = {"name": name, "__doc__": BaseActivation.__doc__}
    return type(f"{title}Activation", (BaseActivation,), members)


AbsActivation = _activation("Abs", "abs")
BReluActivation = _activation("BRelu", "brelu")
ExpActivation = _activation("Exp", "exponential")
IdentityActivation = LinearActivation = _activation("Identity", "")
LogActivation = _activation("Log", "log")
ReciprocalActivation = _activation("Reciprocal", "reciprocal")
ReluActivation = _activation("Relu", "relu")
STanhActivation = _activation("STanh", "stanh")
SequenceSoftmaxActivation = _activation("SequenceSoftmax", "sequence_softmax")
SigmoidActivation = _activation("Sigmoid", "sigmoid")
SoftReluActivation = _activation("SoftRelu", "softrelu")
SoftSignActivation = _activation("SoftSign", "softsign")
SoftmaxActivation = _activation("Softmax", "softmax")
SqrtActivation = _activation("Sqrt", "sqrt")
SquareActivation = _activation("Square", "square")
TanhActivation = _activation("Tanh", "tanh")


def act_name(act: object, default: str = "") -> str:
    """The `active_type` for an argument, which is `default` for None."""
    if not isinstance(act, BaseActivation | None):
        raise ArgumentError(f"An activation must be like TanhActivation(), got {describe(act)}.")
    return default if act is None else act.name


class BasePoolingType:
    """It has a layer type if it can pool sequences, and a pool_type if it can pool images."""

    of_sequences: ClassVar[str] = ""
    of_images = ""

    def __init__(self) -> None:
        self.fields: dict[str, Any] = {}


class MaxPooling(BasePoolingType):
    """The largest value, or for sequences with `output_max_index` the row that has it."""

    of_sequences, of_images = "max", "max-projection"

    def __init__(self, output_max_index: bool | None = None) -> None:
        self.fields = {"output_max_index": output_max_index}


class AvgPooling(BasePoolingType):
    """The sum over the count. For sequences, `strategy` may give another divisor."""

    STRATEGY_AVG, STRATEGY_SUM, STRATEGY_SQROOTN = "average", "sum", "squarerootn"
    of_sequences = "average"

    def __init__(self, strategy: str = "average") -> None:
        self.fields = {"average_strategy": strategy}
        self.of_images = "avg-projection" if strategy == "average" else ""


class SumPooling(AvgPooling):
    """The sum of a sequence."""

    def __init__(self) -> None:
        super().__init__("sum")


class SquareRootNPooling(AvgPooling):
    """The sum of a sequence over the root of its length."""

    def __init__(self) -> None:
        super().__init__("squarerootn")


class CudnnMaxPooling(BasePoolingType):
    """MaxPooling of images."""

    of_images = "cudnn-max-pool"


class CudnnAvgPooling(BasePoolingType):
    """AvgPooling of images."""

    of_images = "cudnn-avg-pool"


class MaxWithMaskPooling(BasePoolingType):
    """MaxPooling of images. The mask cannot be read."""

    of_images = "max-pool-with-mask"


def pooling(given: object, use: str) -> BasePoolingType:
    """A pooling type that can be used on "sequences" or on "images". None gives the maximum."""
    chosen = MaxPooling() if given is None else given
    if not (isinstance(chosen, BasePoolingType) and getattr(chosen, f"of_{use}")):
        found = type(given).__name__ if isinstance(given, BasePoolingType) else describe(given)
        raise ArgumentError(f"{found} cannot pool {use}. Use MaxPooling() or AvgPooling().")
    return chosen


class AggregateLevel:
    """What pooling a sequence leaves: one row a sample, or one a sub-sequence."""

    TO_NO_SEQUENCE = EACH_TIMESTEP = "non-seq"
    TO_SEQUENCE = EACH_SEQUENCE = "seq"


class ExpandLevel:
    """What is expanded: one row a sample, or one a sub-sequence."""

    FROM_NO_SEQUENCE = FROM_TIMESTEP = "non-seq"
    FROM_SEQUENCE = "seq"


class HookAttribute:
    """The hook "pruning": training zeroes that share of a parameter, its smallest values, for good.

    Attributes:
        conf: Its message, whose `sparsity_ratio` is 0.6 unless given.
    """

    def __init__(self, type: str, sparsity_ratio: float | None = None) -> None:
        if sparsity_ratio is not None:
            sparsity_ratio = number("sparsity_ratio", sparsity_ratio, least=0, most=1)
        type = one_of("A hook's type", type, ("pruning",))
        self.conf = ParameterUpdaterHookConfig(type=type, sparsity_ratio=sparsity_ratio)


def hooks_of(given: object) -> list[HookAttribute]:
    """None, one hook or a list of them, as a list."""
    if given is None:
        return []
    hooks: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(each, HookAttribute) for each in hooks):
        raise ArgumentError(f'A hook is like HookAttr("pruning", 0.5), got {describe(given)}.')
    return hooks


class ParameterAttribute:
    """With no initial_ argument, the deviation is one over the root of the first of its dims.

    Attributes:
        attr: The fields of the ParameterConfig that it sets.
    """

    def __init__(
        self,
        name: str | None = None,
        is_static: bool = False,
        initial_std: float | None = None,
        initial_mean: float | None = None,
        initial_max: float | None = None,
        initial_min: float | None = None,
        l1_rate: float | None = None,
        l2_rate: float | None = None,
        learning_rate: float | None = None,
        momentum: float | None = None,
        gradient_clipping_threshold: float | None = None,
        sparse_update: bool = False,
        update_hooks: object = None,
        initializer: Callable[[str], Any] | None = None,
    ) -> None:
        Param(
            name,
            initial_std=initial_std,
            initial_mean=initial_mean,
            initial_max=initial_max,
            initial_min=initial_min,
            l1_rate=l1_rate,
            l2_rate=l2_rate,
            learning_rate=learning_rate,
            gradient_clipping_threshold=gradient_clipping_threshold,
        )
        self.update_hooks = hooks_of(update_hooks)
        self.name, self.initializer = name, initializer
        attr: dict[str, Any] = {"initial_smart": True}
        if initial_min is not None and initial_max is not None:
            middle, spread = (initial_max + initial_min) / 2, (initial_max - initial_min) / 2
            attr = {"initial_mean": middle, "initial_std": spread, "initial_strategy": 1}
        elif initial_mean is not None or initial_std is not None:
            attr = {"initial_mean": initial_mean, "initial_std": initial_std}
        if is_static:
            attr["is_static"] = True
        else:
            attr |= {"decay_rate_l1": l1_rate, "decay_rate": l2_rate}
            attr["learning_rate"] = learning_rate
            attr["momentum"] = momentum and number("momentum", momentum, least=0, below=1)
        if sparse_update:
            attr |= {"sparse_update": True, "sparse_remote_update": True}
        attr["gradient_clipping_threshold"] = gradient_clipping_threshold
        self.attr = {field: value for field, value in attr.items() if value is not None}


class ExtraLayerAttribute:
    """Dropout and error clipping. `device` is recorded, and changes nothing.

    Attributes:
        attr: The fields of the LayerConfig that it sets.
    """

    def __init__(
        self,
        error_clipping_threshold: float | None = None,
        drop_rate: float | None = None,
        device: int | None = None,
    ) -> None:
        Extra(drop_rate=drop_rate or 0, error_clipping_threshold=error_clipping_threshold or 0)
        self.attr = {
            "error_clipping_threshold": error_clipping_threshold,
            "drop_rate": drop_rate,
            "device": device,
        }


HookAttr = HookAttribute
ParamAttr = ParameterAttribute
ExtraAttr = ExtraLayerAttribute

Act = BaseActivation | None
Attr = ParameterAttribute | None
Bias = ParameterAttribute | bool | None
Extras = ExtraLayerAttribute | None
Name = str | None
