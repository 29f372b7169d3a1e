"""Initial values."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from oarlock.base.checks import describe, whole_number
from oarlock.base.errors import ArgumentError, ConfigError
from oarlock.parameters.pool import ParameterPool
from oarlock.proto import ModelConfig, ParameterConfig
from oarlock.proto.parameter_config_pb2 import PARAMETER_INIT_NORMAL, PARAMETER_INIT_UNIFORM
from oarlock.proto.shapes import parameter_shape

# Far enough below float32's largest value that no draw can overflow.
_LARGEST = 1e36


def create(*topologies: ModelConfig, seed: int = 0) -> ParameterPool:
    """A pool with the parameters of all `topologies`, at their initial values.

    A parameter's values depend on its attributes, its name and `seed` alone, so adding a layer
    leaves the other named layers as they were. Topologies share the parameters whose names they
    share, and the first to name one gives its attributes.
    """
    seed = whole_number("seed", seed, least=0)
    if not topologies:
        raise ArgumentError("parameters.create needs at least one topology.")
    configs: dict[str, ParameterConfig] = {}
    for topology in topologies:
        if not isinstance(topology, ModelConfig):
            raise ArgumentError(
                f"parameters.create takes ModelConfig messages, got {describe(topology)}. Make one "
                "with parse_network(cost), and give a seed as seed=."
            )
        for config in topology.parameters:
            first = configs.setdefault(config.name, config)
            if parameter_shape(first) != parameter_shape(config):
                raise ConfigError(
                    f"Parameter {config.name!r} is declared with shapes {parameter_shape(first)} "
                    f"and {parameter_shape(config)}. Give the two layers different names."
                )
    return ParameterPool({name: _initial_values(config, seed) for name, config in configs.items()})


def _initial_values(config: ParameterConfig, seed: int) -> NDArray[np.float32]:
    shape = parameter_shape(config)
    if config.HasField("initial_values"):
        if len(config.initial_values) != 4 * config.size:
            raise ConfigError(
                f"Parameter {config.name!r} has size {config.size}, but its initial_values hold "
                f"{len(config.initial_values) / 4:g} numbers."
            )
        return np.frombuffer(config.initial_values, "<f4").reshape(shape)
    mean, spread = config.initial_mean, config.initial_std
    if not (abs(mean) <= _LARGEST and 0 <= spread <= _LARGEST):
        raise ConfigError(
            f"Parameter {config.name!r} has initial_mean {mean} and initial_std {spread}. Both "
            "must be finite in float32, and initial_std must not be negative."
        )
    name = int.from_bytes(hashlib.sha256(config.name.encode()).digest()[:16])
    random = np.random.default_rng([name, seed])
    if config.initial_strategy == PARAMETER_INIT_NORMAL:
        values = random.standard_normal(shape, np.float32)
    elif config.initial_strategy == PARAMETER_INIT_UNIFORM:
        values = 2 * random.random(shape, np.float32) - 1
    else:
        raise ConfigError(
            f"Parameter {config.name!r} has initial_strategy {config.initial_strategy}. Use 0 "
            "(normal) or 1 (uniform)."
        )
    values *= spread
    values += mean
    return values
