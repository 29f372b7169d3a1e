"""Caffe's fillers. They match its distributions, and not its random stream."""

import math

import numpy as np
from numpy.typing import NDArray

from oarlock.base.errors import choices
from oarlock.proto import ParameterConfig
from oarlock.proto.caffe_pb2 import FillerParameter
from oarlock.proto.parameter_config_pb2 import PARAMETER_INIT_UNIFORM
from oarlock.proto.shapes import Shape

Array = NDArray[np.float32]

_TYPES = ("constant", "uniform", "gaussian", "xavier", "msra", "positive_unitball", "bilinear")
_UNIFORM = ("uniform", "xavier", "positive_unitball")


def filler_complaint(filler: FillerParameter, shape: Shape) -> str | None:
    """Why `filler` cannot fill a blob of this shape, to follow a layer's name."""
    if filler.type not in _TYPES:
        return f"has the unknown filler {filler.type!r}. {choices(filler.type, _TYPES)}"
    if filler.sparse != -1 and not (
        filler.type == "gaussian" and shape and 0 <= filler.sparse <= shape[0]
    ):
        return (
            f"has a {filler.type} filler with sparse: {filler.sparse}. Only a gaussian can be "
            f"sparse, by at most the first length of its blob {shape}."
        )
    if filler.type == "bilinear" and not (len(shape) == 4 and shape[2] == shape[3]):
        return f"has a bilinear filler, which needs four axes and a square filter, not {shape}."
    mean, spread = _mean_and_spread(filler, shape)
    if not (math.isfinite(mean) and 0 <= spread < math.inf):
        return f"has a {filler.type} filler with min above max, a negative std or no finite value."
    return None


def fill(filler: FillerParameter, shape: Shape, random: np.random.Generator) -> Array:
    """A new blob."""
    mean, spread = _mean_and_spread(filler, shape)
    if filler.type == "constant":
        return np.full(shape, mean, np.float32)
    if filler.type == "bilinear":
        return _bilinear(shape)
    values = np.empty(shape, np.float32)
    if filler.type in _UNIFORM:
        random.random(dtype=np.float32, out=values)
        mean, spread = mean - spread, 2 * spread
    else:
        random.standard_normal(dtype=np.float32, out=values)
    values *= spread
    values += mean
    if filler.sparse >= 0:
        values[random.random(shape, np.float32) >= filler.sparse / shape[0]] = 0
    if filler.type == "positive_unitball":
        # A draw of exactly 0 could be all that a slice has.
        np.maximum(values, np.finfo(np.float32).tiny, out=values)
        values /= values.sum(axis=tuple(range(1, len(shape))), keepdims=True)
    return values


def describe_filler(filler: FillerParameter, shape: Shape, config: ParameterConfig) -> None:
    """Have `parameters.create` draw like `filler`. Sparse and unit-ball ones keep the scale."""
    config.initial_mean, config.initial_std = _mean_and_spread(filler, shape)
    if filler.sparse >= 0:
        config.initial_std *= math.sqrt(filler.sparse / shape[0])
    if filler.type in _UNIFORM:
        config.initial_strategy = PARAMETER_INIT_UNIFORM
    if filler.type == "bilinear":
        config.initial_values = _bilinear(shape).astype("<f4").tobytes()


def _mean_and_spread(filler: FillerParameter, shape: Shape) -> tuple[float, float]:
    """The spread is the deviation of a normal distribution, or half the width of a uniform one."""
    fan_in, fan_out = (math.prod(shape) / length for length in (*shape, 1, 1)[:2])
    fan = (fan_in, fan_out, (fan_in + fan_out) / 2)[filler.variance_norm]
    return {
        "uniform": ((filler.min + filler.max) / 2, (filler.max - filler.min) / 2),
        "gaussian": (filler.mean, filler.std),
        "xavier": (0.0, math.sqrt(3 / fan)),
        "msra": (0.0, math.sqrt(2 / fan)),
        "positive_unitball": (1 / fan_in, 1 / fan_in),
    }.get(filler.type, (filler.value, 0.0))


def _bilinear(shape: Shape) -> Array:
    size = shape[-1]
    line = 1 - np.abs(np.arange(size) - (size - 1) / 2) / math.ceil(size / 2)
    return np.array(np.broadcast_to(np.outer(line, line), shape), np.float32, order="C")
