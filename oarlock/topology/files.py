"""Topologies as files."""

from oarlock.base.errors import FileFormatError
from oarlock.base.files import PathLike, as_path
from oarlock.proto import ModelConfig, TrainerConfig
from oarlock.proto.io import read_message, write_message
from oarlock.topology.compiler.graph import TopologyLike, model_config

_HOLDERS: list[type[ModelConfig | TrainerConfig]] = [ModelConfig, TrainerConfig]


def load(path: PathLike) -> ModelConfig:
    """Read a ModelConfig, or a TrainerConfig's model, from a text or binary file.

    The layers need not be of types that oarlock can run.
    """
    message = read_message(as_path(path), _HOLDERS)
    model = message.model_config if isinstance(message, TrainerConfig) else message
    if not model.layers:
        raise FileFormatError(f"{path} holds no layers.")
    return model


def save(config: TopologyLike, path: PathLike) -> None:
    """Write a topology atomically: as text to `.pbtxt` and the like, as binary to `.pb`.

    Of a Topology it writes the config alone: names and shapes, but no code and no initial values.
    """
    write_message(model_config(config), as_path(path))
