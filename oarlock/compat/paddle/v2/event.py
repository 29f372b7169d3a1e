"""What a handler of `trainer.SGD` receives. Passes and batches count from 0."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

from oarlock.compat.paddle.swig_paddle import GradientMachine

__all__ = [
    "BeginIteration",
    "BeginPass",
    "EndForwardBackward",
    "EndIteration",
    "EndPass",
    "TestResult",
]


@dataclass(kw_only=True)
class _WithMachine:
    _machine: Callable[[], GradientMachine] = field(repr=False, compare=False)

    @property
    def gm(self) -> GradientMachine:
        """A machine with the weights of the moment and the latest batch's forward pass."""
        return self._machine()


@dataclass
class BeginPass:
    """Before a pass."""

    pass_id: int


@dataclass
class BeginIteration:
    """A batch has been read."""

    pass_id: int
    batch_id: int


@dataclass
class EndForwardBackward(_WithMachine):
    """The batch's gradients can be read, and the weights are not updated yet."""

    pass_id: int
    batch_id: int


@dataclass
class EndIteration(_WithMachine):
    """After a batch's update. Its mean cost and its metrics are from before."""

    pass_id: int
    batch_id: int
    cost: float
    metrics: dict[str, float]


@dataclass
class EndPass(_WithMachine):
    """After a pass, with the metrics of its training batches."""

    pass_id: int
    metrics: dict[str, float]


@dataclass
class TestResult:
    """The mean cost and the metrics of a test."""

    __test__: ClassVar[bool] = False  # The name would make pytest collect it in users' tests.

    cost: float
    metrics: dict[str, float]
