"""Training: the trainer, its events and handlers, and update equations."""

from oarlock.trainer import handlers, optimizer
from oarlock.trainer.checkpoints import Checkpoints
from oarlock.trainer.events import (
    BaseEvent,
    BeginIteration,
    BeginPass,
    BeginTraining,
    CompleteTrainOneBatch,
    EndIteration,
    EndPass,
    EndTraining,
    LazyParameterPool,
    StopTraining,
    TestResult,
)
from oarlock.trainer.rules.equations.function import CustomizeUpdateEquation
from oarlock.trainer.rules.objective import Objective
from oarlock.trainer.sgd import ITrainer, SGDTrainer

__all__ = [
    "BaseEvent",
    "BeginIteration",
    "BeginPass",
    "BeginTraining",
    "Checkpoints",
    "CompleteTrainOneBatch",
    "CustomizeUpdateEquation",
    "EndIteration",
    "EndPass",
    "EndTraining",
    "ITrainer",
    "LazyParameterPool",
    "Objective",
    "SGDTrainer",
    "StopTraining",
    "TestResult",
    "handlers",
    "optimizer",
]
