"""Initial values."""

import hashlib
import io
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.base.checks import describe, whole_number
from oarlock.base.errors import ArgumentError, ConfigError
from oarlock.base.memory import shortfall
from oarlock.base.ranks import world_size
from oarlock.base.shards import from_rows, is_global
from oarlock.parameters.pool import ParameterPool, pool_that_owns
from oarlock.parameters.sharing import refuse_chance_sharing
from oarlock.proto import ModelConfig, ParameterConfig
from oarlock.proto.dtypes import master_dtype
from oarlock.proto.parameter_config_pb2 import PARAMETER_INIT_NORMAL, PARAMETER_INIT_UNIFORM
from oarlock.proto.shapes import parameter_dtype, parameter_shape
from oarlock.proto.starts import FROM_CODE, WithInitialValues

# Far enough below float32's largest value that no draw can overflow.
_LARGEST = 1e36
_MOST_AXES = 32
_LEAST_LAZY = 1 << 16
_DRAWN_AT_ONCE = 1 << 21


def create(*topologies: ModelConfig | WithInitialValues, seed: int = 0) -> ParameterPool:
    """A pool with the parameters of all `topologies`, at their initial values.

    A parameter's values depend on its attributes, its name and `seed` alone, so adding a layer
    leaves the other named layers as they were. Topologies share the parameters whose names they
    share, and the first to name one gives its attributes. Those of a function of your own start
    from the arrays that it was given, whatever the seed.

    Raises:
        ConfigError: Several topologies have an unnamed layer with weights under one number, and are
            not a whole model and its parts.

    Args:
        *topologies: The models, usually one.
        seed: Picks the random initial values.

    Example:
        >>> from oarlock import parameters, topology
        >>> from oarlock.topology import data_type, layer
        >>> x = layer.data("x", data_type.dense_vector(3))
        >>> model = topology.parse_network(layer.fc(x, 2, name="out"))
        >>> parameters.create(model, seed=0)
        <ParameterPool '_out.w0': (3, 2), '_out.wbias': (1, 2)>
    """
    seed = whole_number("seed", seed, least=0)
    if not topologies:
        raise ArgumentError("parameters.create needs at least one topology.")
    configs: dict[str, ParameterConfig] = {}
    given: dict[str, NDArray[Any]] = {}
    ties: dict[str, Sequence[str]] = {}
    models = []
    for topology in topologies:
        if isinstance(topology, WithInitialValues):
            given |= {k: v for k, v in topology.initial_values.items() if k not in configs}
            ties.update(topology._ties())
            topology = topology.config
        if not isinstance(topology, ModelConfig):
            raise ArgumentError(
                f"parameters.create takes ModelConfig messages, got {describe(topology)}. Make one "
                "with parse_network(cost), and give a seed as seed=."
            )
        models.append(topology)
        for config in topology.parameters:
            first = configs.setdefault(config.name, config)
            if parameter_shape(first) != parameter_shape(config):
                raise ConfigError(
                    f"Parameter {config.name!r} is declared with shapes {parameter_shape(first)} "
                    f"and {parameter_shape(config)}. Give the two layers different names."
                )
    refuse_chance_sharing(models)
    # Which shards this process is to hold is known only once a trainer has the pool.
    later = {name for name, it in configs.items() if world_size() > 1 and it.size >= _LEAST_LAZY}
    _check_size(configs, later)
    pool = pool_that_owns(
        {
            name: _own(given[name])
            if name in given
            else _initial_values(config, seed, is_lazy=name in later)
            for name, config in configs.items()
        }
    )
    pool._masters = frozenset(name for name, config in configs.items() if _has_master(config))
    pool._ties = ties
    return pool


def _own(given: Any) -> Any:
    """An array that nothing can change is shared, so that a frozen weight is held once."""
    if is_global(given):
        return given.copy()
    return np.array(given, order="C", copy=given.flags.writeable or None)


def _has_master(config: ParameterConfig) -> bool:
    return not config.is_static and master_dtype(dtype := parameter_dtype(config)) != dtype


def _check_size(configs: Mapping[str, ParameterConfig], later: Collection[str]) -> None:
    for name, config in configs.items():
        if len(config.dims) > _MOST_AXES:
            raise ConfigError(
                f"Parameter {name!r} has {len(config.dims)} dims, and at most {_MOST_AXES} are "
                "allowed. The config may be damaged."
            )
    if not (configs := {name: each for name, each in configs.items() if name not in later}):
        return
    largest = max(configs.values(), key=lambda config: config.size)
    total = sum(config.size for config in configs.values())
    sizes = [each.size * parameter_dtype(each).itemsize for each in configs.values()]
    if problem := shortfall(sum(sizes) + max(sizes)):
        raise ConfigError(
            f"The model has {total:,} weights, and creating them {problem}. Its largest parameter "
            f"is {largest.name!r}, of shape {parameter_shape(largest)}. Make that layer smaller."
        )


def _initial_values(config: ParameterConfig, seed: int, *, is_lazy: bool) -> Any:
    """Lazy ones are the very same numbers, of which a reading keeps only those that it wants."""
    shape, dtype, whole = parameter_shape(config), parameter_dtype(config), _stream(config, seed)
    if not is_lazy:
        return whole(config.size).reshape(shape).astype(dtype, copy=False)
    width = config.size // shape[0]

    def start() -> Callable[[int, int], NDArray[Any]]:
        draw, drawn = _stream(config, seed), 0

        def rows(first: int, end: int) -> NDArray[Any]:
            nonlocal drawn
            for at in range(drawn, first * width, _DRAWN_AT_ONCE):
                draw(min(_DRAWN_AT_ONCE, first * width - at))
            drawn = end * width
            return draw(drawn - first * width).astype(dtype, copy=False)

        return rows

    recipe = hashlib.sha256(config.SerializeToString(deterministic=True) + b" %d" % seed)
    return replace(from_rows(shape, dtype, start), recipe=recipe.hexdigest()[:16])


def _stream(config: ParameterConfig, seed: int) -> Callable[[int], NDArray[np.float32]]:
    """What gives the next so many values."""
    if config.initial_strategy == FROM_CODE:
        raise ConfigError(
            f"Parameter {config.name!r} starts from an array that was given in Python, which a "
            "ModelConfig or a file does not hold. Build the topology again in Python, or read "
            "saved weights with parameters.load."
        )
    if config.HasField("initial_values"):
        if len(config.initial_values) != 4 * config.size:
            raise ConfigError(
                f"Parameter {config.name!r} has size {config.size}, but its initial_values hold "
                f"{len(config.initial_values) / 4:g} numbers."
            )
        file = io.BytesIO(config.initial_values)
        return lambda count: np.frombuffer(file.read(4 * count), "<f4").astype(np.float32)
    mean, spread = config.initial_mean, config.initial_std
    if not (abs(mean) <= _LARGEST and 0 <= spread <= _LARGEST):
        raise ConfigError(
            f"Parameter {config.name!r} has initial_mean {mean} and initial_std {spread}. Both "
            "must be finite in float32, and initial_std must not be negative."
        )
    if not spread and config.initial_strategy in (PARAMETER_INIT_NORMAL, PARAMETER_INIT_UNIFORM):
        return lambda n: np.full(n, mean, np.float32) if mean else np.zeros(n, np.float32)
    name = int.from_bytes(hashlib.sha256(config.name.encode()).digest()[:16])
    random = np.random.default_rng([name, seed])
    if config.initial_strategy not in (PARAMETER_INIT_NORMAL, PARAMETER_INIT_UNIFORM):
        raise ConfigError(
            f"Parameter {config.name!r} has initial_strategy {config.initial_strategy}. Use 0 "
            "(normal) or 1 (uniform)."
        )

    def draw(count: int) -> NDArray[np.float32]:
        if config.initial_strategy == PARAMETER_INIT_NORMAL:
            values = random.standard_normal(count, np.float32)
        else:
            values = 2 * random.random(count, np.float32) - 1
        values *= spread
        values += mean
        return values

    return draw
