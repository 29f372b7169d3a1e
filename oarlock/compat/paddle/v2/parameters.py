"""A model's weights by name, and their tar."""

import copy
import io
from collections.abc import Callable, Iterator
from typing import IO, Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike, NDArray

from oarlock import parameters as pools
from oarlock.base.checks import describe
from oarlock.base.errors import ArgumentError, ConfigError, UnknownNameError, choices
from oarlock.compat.paddle.swig_paddle import UnsupportError
from oarlock.compat.paddle.swig_paddle.flags import FLAGS
from oarlock.compat.paddle.v2.topology import Layers, Topology, binary
from oarlock.parameters import IParameterPool, ParameterFlag, ParameterPool
from oarlock.parameters.formats.paddle import put_parameter, take_parameter
from oarlock.parameters.formats.paddle_tar import put_tar, take_tar
from oarlock.parameters.pool import store_of
from oarlock.proto import ModelConfig, ParameterConfig
from oarlock.proto.shapes import parameter_shape, same_layout

__all__ = ["IParameterPool", "ParameterFlag", "Parameters", "create"]


class Parameters(IParameterPool):
    """Arrays of float32 by name, which a trainer then trains in place.

    Until a trainer has them, `get` gives the array itself. From then on it gives a **flat copy**.
    """

    def __init__(self) -> None:
        self._configs: dict[str, ParameterConfig] = {}
        self._arrays: dict[str, NDArray[Any]] = {}
        self._pool: ParameterPool | None = None
        # The trainer sets it for each batch: the gradient of a parameter that it trains.
        self._gradient: Callable[[str], NDArray[Any] | None] | None = None
        self._writes = 0

    def __append_config__(self, param_conf: ParameterConfig) -> None:
        """Add a parameter of zeros."""
        if not isinstance(param_conf, ParameterConfig):
            raise ArgumentError(f"This needs a ParameterConfig, got {describe(param_conf)}.")
        if param_conf.name in self._configs:
            raise ArgumentError(f"There is a parameter {param_conf.name!r} already.")
        self._put(param_conf, np.zeros(param_conf.size))

    def keys(self) -> list[str]:
        """The parameters' names."""
        return list(self._configs)

    names = get_names = keys

    def has_key(self, key: object) -> bool:
        """Whether there is a parameter of this name."""
        return key in self._configs

    __contains__ = has_key

    def __iter__(self) -> Iterator[str]:
        return iter(self._configs)

    def get_shape(self, key: str) -> tuple[int, ...]:
        """A parameter's dims, or one row if it has none, as a convolution's weights do."""
        if not (isinstance(key, str) and key in self._configs):
            raise UnknownNameError(f"There is no parameter {key!r}. {choices(key, self._configs)}")
        return parameter_shape(self._configs[key])

    def get_parameter(
        self, name: str, flag: ParameterFlag = ParameterFlag.READ_WRITE
    ) -> NDArray[Any]:
        """The values in their shape. With a write flag, edits count until the next step."""
        self.get_shape(name)
        return self._arrays[name] if self._pool is None else self._pool.get_parameter(name, flag)

    def get(self, parameter_name: str) -> NDArray[Any]:
        """A parameter's values."""
        values = self.get_parameter(parameter_name, ParameterFlag.READ_ONLY)
        return values if self._pool is None else values.flatten()

    def set(self, parameter_name: str, value: ArrayLike) -> None:
        """Copy in an array that has the parameter's shape, or is flat."""
        shape, array = self.get_shape(parameter_name), np.asarray(value)
        if array.dtype.kind not in "biuf" or not same_layout(array.shape, shape):
            raise ArgumentError(
                f"Parameter {parameter_name!r} needs numbers of shape {shape}, got "
                f"{describe(value)}."
            )
        self._writes += 1
        held = self._arrays if self._pool is None else self._pool
        held[parameter_name] = array.astype(np.float32).reshape(shape)

    __getitem__, __setitem__ = get, set

    def get_grad(self, key: str) -> NDArray[Any]:
        """The batch's summed gradient, flat, at `EndForwardBackward`. At other times it is zero."""
        size = int(np.prod(self.get_shape(key)))
        if self._pool is None:
            raise UnsupportError("There are no gradients before a trainer has these parameters.")
        found = self._gradient(key) if self._gradient else None
        return np.zeros(size, np.float32) if found is None else np.array(found).ravel()

    def serialize(self, name: str, f: IO[bytes]) -> None:
        """Write one parameter's file."""
        put_parameter(binary(f, "write"), self.get(name))

    def deserialize(self, name: str, f: IO[bytes]) -> None:
        """Read one parameter's file."""
        self.get_shape(name)
        content, what = binary(f, "read").read(), f"The file for parameter {name!r}"
        self.set(name, take_parameter(io.BytesIO(content), len(content), what, self._configs[name]))

    def to_tar(self, f: IO[bytes]) -> None:
        """Write all parameters with their configs to an open file."""
        self._to_tar(f, self)

    @staticmethod
    def from_tar(f: IO[bytes]) -> "Parameters":
        """Read an open tar, which may be gzipped.

        Args:
            f: The file, open to read bytes.

        Example:
            >>> from oarlock.compat.paddle import v2 as paddle
            >>> x = paddle.layer.data("x", paddle.data_type.dense_vector(3))
            >>> line = paddle.layer.fc(x, 1, paddle.activation.Linear(), name="line")
            >>> with open("line.tar", "wb") as file:
            ...     paddle.parameters.create(line).to_tar(file)
            >>> with open("line.tar", "rb") as file:
            ...     paddle.parameters.Parameters.from_tar(file)["_line.w0"].shape
            (3, 1)
        """
        parameters, content = Parameters(), io.BytesIO(binary(f, "read").read())
        for config, values in take_tar(content, str(getattr(f, "name", "The file"))):
            parameters._put(config, values)
        return parameters

    def init_from_tar(self, f: IO[bytes]) -> None:
        """Take from an open tar the parameters that both have. If none fit, it is an error."""
        other = Parameters.from_tar(f)
        shared = {name: other.values_for(it) for name, it in self._configs.items() if name in other}
        if not shared:
            raise ConfigError(
                f"The tar has {describe(other.keys())}, and none of {describe(self.keys())}."
            )
        for name, values in shared.items():
            self.set(name, values)

    def values_for(self, config: ParameterConfig) -> NDArray[Any]:
        """The values for a model's parameter, in its shape."""
        values = self.get_parameter(config.name, ParameterFlag.READ_ONLY)
        shape = parameter_shape(config)
        # Paddle gives a convolution's weights no dims.
        if values.size != config.size or (config.dims and not same_layout(values.shape, shape)):
            raise ConfigError(
                f"The model needs parameter {config.name!r} with shape {shape}, but it has shape "
                f"{values.shape}. Were these parameters made for another model?"
            )
        return values.reshape(shape)

    def _put(self, config: ParameterConfig, values: NDArray[Any]) -> None:
        self._configs[config.name] = kept = copy.deepcopy(config)
        kept.ClearField("initial_values")
        array = values.astype(np.float32).reshape(parameter_shape(config))
        if self._pool is None:
            self._arrays[config.name] = array
        else:
            store_of(self._pool).make_current()
            store_of(self._pool).put({config.name: jnp.array(array)})

    def _draw_missing(self, model: ModelConfig) -> None:
        missing = [each for each in model.parameters if each.name not in self]
        if missing:
            # The same model again gets other values, as for the members of an ensemble.
            drawn = pools.create(ModelConfig(parameters=missing), seed=FLAGS.seed + FLAGS.draws)
            FLAGS.draws += 1
            for config in missing:
                self._put(config, drawn[config.name])

    def _pool_for(self, model: ModelConfig) -> ParameterPool:
        """Hand the values over to training. Those of `model` that are lacking are drawn."""
        own = [(each, self.values_for(each)) for each in model.parameters if each.name in self]
        self._draw_missing(model)
        for config, values in own:
            self._put(config, values)
        if self._pool is None:
            self._pool, self._arrays = ParameterPool(self._arrays), {}
        return self._pool

    def _to_tar(self, f: IO[bytes], values: IParameterPool) -> None:
        arrays = {name: values.get_parameter(name, ParameterFlag.READ_ONLY) for name in self}
        put_tar(file := binary(f, "write"), arrays, self._configs)
        file.flush()


def checked(parameters: object) -> Parameters:
    """Return `parameters` if they are `Parameters`, or refuse them."""
    if not isinstance(parameters, Parameters):
        raise ArgumentError(
            "parameters must come from paddle.parameters.create or Parameters.from_tar, got "
            f"{describe(parameters)}."
        )
    return parameters


def create(layers: Layers | ModelConfig, *more: ModelConfig) -> Parameters:
    """New parameters, drawn as their attributes say, for a cost, a list of layers, or models.

    Args:
        layers: A layer, a list of layers, or a ModelConfig.
        *more: Further ModelConfigs, whose parameters join those.

    Example:
        >>> from oarlock.compat.paddle import v2 as paddle
        >>> x = paddle.layer.data("x", paddle.data_type.dense_vector(3))
        >>> line = paddle.layer.fc(x, 1, paddle.activation.Linear(), name="line")
        >>> paddle.parameters.create(line).names()
        ['_line.w0', '_line.wbias']
    """
    parameters = Parameters()
    for each in (layers, *more):
        parameters._draw_missing(each if isinstance(each, ModelConfig) else Topology(each).proto())
    return parameters
