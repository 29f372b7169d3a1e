"""Built-in update equations, and schedules for their learning rate.

In the formulas w is the parameter, g its gradient, t the step from 1, and lr the learning rate: a
number, or a function of t. State starts at zero. `weight_decay` adds `weight_decay * w` to g,
except in AdamW. A handler may change any setting, and the change counts from the next batch.
"""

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
