"""Paddle's v2 API, with its defaults and numbers: `from oarlock.compat.paddle import v2 as paddle`.

Under `oarlock run`, `import paddle.v2 as paddle` gives the same.
"""

import os

from oarlock.compat.paddle import data_types as data_type
from oarlock.compat.paddle import optimizer, swig_paddle
from oarlock.compat.paddle.trainer_config_helpers import layer_math as op
from oarlock.compat.paddle.v2 import (
    activation,
    attr,
    data_feeder,
    dataset,
    evaluator,
    event,
    image,
    inference,
    layer,
    minibatch,
    networks,
    parameters,
    plot,
    pooling,
    reader,
    topology,
    trainer,
)
from oarlock.compat.paddle.v2.inference import infer
from oarlock.compat.paddle.v2.minibatch import batch

__all__ = [
    "activation",
    "attr",
    "batch",
    "data_feeder",
    "data_type",
    "dataset",
    "evaluator",
    "event",
    "image",
    "infer",
    "inference",
    "init",
    "layer",
    "minibatch",
    "networks",
    "op",
    "optimizer",
    "parameters",
    "plot",
    "pooling",
    "reader",
    "topology",
    "trainer",
]

_PREFIX = "PADDLE_INIT_"


def init(**flags: object) -> None:
    """Set the process's flags, which variables such as `PADDLE_INIT_SEED` also give.

    `seed` picks the initial weights and the dropout. Those for hardware, such as `use_gpu` and
    `trainer_count`, are ignored. Calling this is optional.

    Args:
        **flags: Paddle's flags, by name.

    Example:
        >>> from oarlock.compat.paddle import v2 as paddle
        >>> paddle.init(use_gpu=False, seed=1)
    """
    named = {name: value for name, value in os.environ.items() if name.startswith(_PREFIX)}
    given = {name.removeprefix(_PREFIX).lower(): value for name, value in named.items()} | flags
    swig_paddle.initPaddle(*(f"--{name}={value}" for name, value in given.items()))
