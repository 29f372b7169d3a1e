"""Paddle's step-by-step API, `py_paddle.swig_paddle`, under its names."""

from oarlock.base.errors import FileAccessError as IOError
from oarlock.compat.paddle.swig_paddle.arguments import Arguments
from oarlock.compat.paddle.swig_paddle.arrays import (
    IVector,
    Matrix,
    RangeError,
    UnsupportError,
    Vector,
)
from oarlock.compat.paddle.swig_paddle.configs import (
    ModelConfig,
    OptimizationConfig,
    ParameterConfig,
    TrainerConfig,
)
from oarlock.compat.paddle.swig_paddle.converter import DataProviderConverter
from oarlock.compat.paddle.swig_paddle.evaluator import Evaluator
from oarlock.compat.paddle.swig_paddle.flags import initPaddle, isUsingGpu
from oarlock.compat.paddle.swig_paddle.machine import (
    CREATE_MODE_NORMAL,
    CREATE_MODE_SGD_SPARSE_CPU_TRAINING,
    CREATE_MODE_TESTING,
    PASS_GC,
    PASS_TEST,
    PASS_TRAIN,
    GradientMachine,
)
from oarlock.compat.paddle.swig_paddle.parameter import Parameter
from oarlock.compat.paddle.swig_paddle.trainer import Trainer
from oarlock.compat.paddle.swig_paddle.updaters import (
    NO_SPARSE_ID,
    ParameterOptimizer,
    ParameterUpdater,
)
from oarlock.compat.paddle.updates.buffers import (
    NUM_PARAMETER_TYPES,
    PARAMETER_APPLY,
    PARAMETER_COLS,
    PARAMETER_DELTA,
    PARAMETER_GRADIENT,
    PARAMETER_GRADIENT_SQURESUM,
    PARAMETER_GRADIENT_SQURESUM1,
    PARAMETER_GRADIENT_SUM,
    PARAMETER_LEARNING_RATE,
    PARAMETER_MOMENTUM,
    PARAMETER_MOMENTUM_UT,
    PARAMETER_MOMENTUM_VT,
    PARAMETER_ROWS,
    PARAMETER_SECOND_MOMENTUM,
    PARAMETER_SUM1,
    PARAMETER_SUM2,
    PARAMETER_SUM3,
    PARAMETER_UPDATE_TIME,
    PARAMETER_VALUE,
    PARAMETER_WEIGHTED_INFINITY_NORM,
)

__all__ = [
    "CREATE_MODE_NORMAL",
    "CREATE_MODE_SGD_SPARSE_CPU_TRAINING",
    "CREATE_MODE_TESTING",
    "NO_SPARSE_ID",
    "NUM_PARAMETER_TYPES",
    "PARAMETER_APPLY",
    "PARAMETER_COLS",
    "PARAMETER_DELTA",
    "PARAMETER_GRADIENT",
    "PARAMETER_GRADIENT_SQURESUM",
    "PARAMETER_GRADIENT_SQURESUM1",
    "PARAMETER_GRADIENT_SUM",
    "PARAMETER_LEARNING_RATE",
    "PARAMETER_MOMENTUM",
    "PARAMETER_MOMENTUM_UT",
    "PARAMETER_MOMENTUM_VT",
    "PARAMETER_ROWS",
    "PARAMETER_SECOND_MOMENTUM",
    "PARAMETER_SUM1",
    "PARAMETER_SUM2",
    "PARAMETER_SUM3",
    "PARAMETER_UPDATE_TIME",
    "PARAMETER_VALUE",
    "PARAMETER_WEIGHTED_INFINITY_NORM",
    "PASS_GC",
    "PASS_TEST",
    "PASS_TRAIN",
    "Arguments",
    "DataProviderConverter",
    "Evaluator",
    "GradientMachine",
    "IOError",
    "IVector",
    "Matrix",
    "ModelConfig",
    "OptimizationConfig",
    "Parameter",
    "ParameterConfig",
    "ParameterOptimizer",
    "ParameterUpdater",
    "RangeError",
    "Trainer",
    "TrainerConfig",
    "UnsupportError",
    "Vector",
    "initPaddle",
    "isUsingGpu",
]
