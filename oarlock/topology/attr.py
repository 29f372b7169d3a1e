"""Attributes of a parameter and of a layer."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

from numpy.typing import ArrayLike

from oarlock.base.checks import describe, number
from oarlock.base.errors import ArgumentError

__all__ = ["Extra", "ExtraAttr", "Param", "ParamAttr"]


@dataclass(frozen=True, eq=False)
class Param:
    """How a parameter starts and is trained. Pass it as `param_attr` or `bias_attr`.

    Attributes:
        name: Layers that give the same name share one parameter.
        is_static: Never update it.
        initial_mean, initial_std: Start from a normal distribution. One that is left out keeps the
            layer's default.
        initial_min, initial_max: Start from a uniform distribution.
        initializer: Start from this number or array, or from what this function returns for the
            parameter's name. The values are stored in the topology.
        learning_rate: A multiplier of each update's change.
        l1_rate, l2_rate: Add `l1_rate * sign(w) + l2_rate * w` to the gradient.
        gradient_clipping_threshold: Clip each element of the gradient to plus or minus this.
        sparse_update: For a table, update only the rows that a batch used, under any rule.
    """

    name: str | None = None
    _: KW_ONLY
    is_static: bool | None = None
    initial_mean: float | None = None
    initial_std: float | None = None
    initial_min: float | None = None
    initial_max: float | None = None
    initializer: ArrayLike | Callable[[str], ArrayLike] | None = None
    learning_rate: float | None = None
    l1_rate: float | None = None
    l2_rate: float | None = None
    gradient_clipping_threshold: float | None = None
    sparse_update: bool | None = None

    def __post_init__(self) -> None:
        if self.name is not None and not (isinstance(self.name, str) and self.name):
            raise ArgumentError(f"A parameter's name must be text, got {describe(self.name)}.")
        for field in ("initial_mean", "initial_min", "initial_max"):
            if getattr(self, field) is not None:
                number(field, getattr(self, field))
        for field in (
            "initial_std",
            "learning_rate",
            "l1_rate",
            "l2_rate",
            "gradient_clipping_threshold",
        ):
            if getattr(self, field) is not None:
                number(field, getattr(self, field), least=0)
        normal = self.initial_mean is not None or self.initial_std is not None
        uniform = self.initial_min is not None or self.initial_max is not None
        if normal + uniform + (self.initializer is not None) > 1:
            raise ArgumentError(
                "A parameter starts in one way: give initial_mean and initial_std, or initial_min "
                "and initial_max, or initializer."
            )
        low, high = self.initial_min, self.initial_max
        if uniform and (low is None or high is None or low > high):
            raise ArgumentError(
                f"A uniform start needs initial_min <= initial_max, got {low} and {high}."
            )


@dataclass(frozen=True, kw_only=True)
class Extra:
    """What a layer does after its activation. Pass it as `layer_attr`.

    Attributes:
        drop_rate: The share of outputs that training sets to zero. The rest are scaled up, so
            testing changes nothing.
        error_clipping_threshold: Clip each element of the gradient at the layer's output to plus
            or minus this. 0 clips nothing.
    """

    drop_rate: float = 0.0
    error_clipping_threshold: float = 0.0

    def __post_init__(self) -> None:
        number("The dropout rate", self.drop_rate, least=0, below=1)
        number("error_clipping_threshold", self.error_clipping_threshold, least=0)


ParamAttr = Param
ExtraAttr = Extra
