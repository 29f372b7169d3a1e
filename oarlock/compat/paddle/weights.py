"""Where a run of a TrainerConfig gets its first weights, and where it leaves each pass's."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from oarlock import parameters
from oarlock.base.errors import ConfigError
from oarlock.base.files import PathLike, as_path
from oarlock.proto import ModelConfig, TrainerConfig
from oarlock.proto.shapes import parameter_shape, same_layout


def pass_folder(config: TrainerConfig, pass_id: int) -> Path:
    """The folder for the weights after a pass."""
    return as_path(config.save_dir) / f"pass-{pass_id:05d}"


def first_weights(config: TrainerConfig, seed: int) -> Mapping[str, NDArray[Any]]:
    """Those of `init_model_path`, or of the pass before `start_pass`, or else random ones."""
    if config.init_model_path:
        return read_weights(config.model_config, config.init_model_path)
    if config.start_pass > 0:
        return read_weights(config.model_config, pass_folder(config, config.start_pass - 1))
    return parameters.create(config.model_config, seed=seed)


def read_weights(model: ModelConfig, path: PathLike) -> dict[str, NDArray[Any]]:
    """Every parameter of `model`, in its shape, from a file or folder that may hold more."""
    stored, found = parameters.load(path), {}
    for config in model.parameters:
        name, shape = config.name, parameter_shape(config)
        array = stored.get(name)
        if array is None or not same_layout(array.shape, shape):
            has = "lacks it" if array is None else f"has it with shape {array.shape}"
            raise ConfigError(
                f"The model needs parameter {name!r} with shape {shape}, but {path} {has}. Were "
                "those weights made for another config?"
            )
        found[name] = array.reshape(shape).astype("float32")
    return found
