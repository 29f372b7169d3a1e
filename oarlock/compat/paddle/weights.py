"""Where a run of a TrainerConfig gets its first weights, and where it leaves each pass's."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock import parameters
from oarlock.base.errors import ConfigError
from oarlock.base.files import PathLike, as_path
from oarlock.proto import ModelConfig, TrainerConfig
from oarlock.proto.shapes import parameter_shape, same_layout


def pass_folder(config: TrainerConfig, pass_id: int, part: int = 0) -> Path:
    """The folder for the weights after a pass, or for those of a save within it, counted from 1."""
    return as_path(config.save_dir) / (f"pass-{pass_id:05d}" + f"-{part:03d}" * bool(part))


def first_weights(
    config: TrainerConfig, seed: int, missing: str = "fail"
) -> Mapping[str, NDArray[Any]]:
    """Those of `init_model_path`, or of the pass before `start_pass`, or else random ones."""
    if config.init_model_path:
        return read_weights(config.model_config, config.init_model_path, missing, seed)
    if config.start_pass > 0:
        earlier = pass_folder(config, config.start_pass - 1)
        return read_weights(config.model_config, earlier, missing, seed)
    return parameters.create(config.model_config, seed=seed)


def read_weights(
    model: ModelConfig, path: PathLike, missing: str = "fail", seed: int = 0
) -> dict[str, NDArray[Any]]:
    """Every parameter of `model`, in its shape, from a file or folder that may hold more.

    One that is not there is drawn if `missing` is "rand", and is zero if it is "zero".
    """
    stored, found = parameters.load(path), {}
    drawn = {} if missing == "fail" else parameters.create(model, seed=seed)
    for config in model.parameters:
        name, shape = config.name, parameter_shape(config)
        array = stored.get(name)
        if array is None and name in drawn:
            array = drawn[name] if missing == "rand" else np.zeros(shape)
        if array is None or not same_layout(array.shape, shape):
            has = "lacks it" if array is None else f"has it with shape {array.shape}"
            raise ConfigError(
                f"The model needs parameter {name!r} with shape {shape}, but {path} {has}. Were "
                "those weights made for another config?"
            )
        found[name] = array.reshape(shape).astype("float32")
    return found
