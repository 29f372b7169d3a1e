"""Built-in update equations, and schedules for their learning rate."""

from oarlock.trainer.optimizer.rules import (
    AdaDelta,
    AdaGrad,
    Adam,
    Adamax,
    AdamW,
    Momentum,
    RMSProp,
)
from oarlock.trainer.optimizer.schedules import (
    CosineDecay,
    ExponentialDecay,
    PiecewiseConstant,
    PolynomialDecay,
    StepDecay,
    Warmup,
)

__all__ = [
    "AdaDelta",
    "AdaGrad",
    "Adam",
    "AdamW",
    "Adamax",
    "CosineDecay",
    "ExponentialDecay",
    "Momentum",
    "PiecewiseConstant",
    "PolynomialDecay",
    "RMSProp",
    "StepDecay",
    "Warmup",
]
