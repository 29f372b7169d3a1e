"""Topologies as files."""

from oarlock.base.errors import FileFormatError, MissingFileError
from oarlock.base.files import PathLike, file_errors
from oarlock.base.runs import MANIFEST, MODEL, TOPOLOGY, list_checkpoints
from oarlock.base.urls import Location, as_location, downloaded, uploaded
from oarlock.proto import ModelConfig, TrainerConfig
from oarlock.proto.io import read_message, write_message
from oarlock.topology.compiler.graph import TopologyLike, model_config

_HOLDERS: list[type[ModelConfig | TrainerConfig]] = [ModelConfig, TrainerConfig]


def load(path: PathLike) -> ModelConfig:
    """Read a ModelConfig, or a TrainerConfig's model, from a text or binary file.

    `path` may also be a checkpoint or a run's folder, as in `topology.load("run")`, and an fsspec
    URL. The layers need not be of types that oarlock can run.

    Args:
        path: The file, the folder or the URL.

    Example:
        >>> from oarlock import topology
        >>> from oarlock.topology import data_type, layer
        >>> x = layer.data("x", data_type.dense_vector(3))
        >>> model = topology.parse_network(layer.fc(x, 2, name="out"))
        >>> topology.save(model, "model.pbtxt")
        >>> topology.load("model.pbtxt") == model
        True
    """
    return load_at(as_location(path))


def load_at(path: Location) -> ModelConfig:
    """`load`, for a path that has been checked."""
    file = _file_of(path)
    while True:
        try:
            with downloaded(file) as local:
                message = read_message(local, _HOLDERS)
            break
        except MissingFileError:
            # A live run may just have pruned that checkpoint.
            if file == (file := _file_of(path)):
                raise
    model = message.model_config if isinstance(message, TrainerConfig) else message
    if not model.layers:
        raise FileFormatError(f"{path} holds no layers.")
    return model


def save(config: TopologyLike, path: PathLike) -> None:
    """Write a topology atomically: as text to `.pbtxt` and the like, as binary to `.pb`.

    Of a Topology it writes the config alone: names and shapes, but no code and no initial values.

    Args:
        config: The topology.
        path: The file. Its suffix picks the format.

    Example:
        >>> from pathlib import Path
        >>> from oarlock import topology
        >>> from oarlock.topology import data_type, layer
        >>> x = layer.data("x", data_type.dense_vector(3))
        >>> model = topology.parse_network(layer.fc(x, 2, name="out"))
        >>> topology.save(model, "model.pbtxt")
        >>> 'type: "fc"' in Path("model.pbtxt").read_text()
        True
    """
    message = model_config(config)
    with uploaded(as_location(path)) as local:
        write_message(message, local)


def _file_of(path: Location) -> Location:
    with file_errors("read", path):
        if not path.is_dir():
            return path
        if (path / MODEL).exists():
            return path / MODEL
        if checkpoints := list_checkpoints(path):
            return checkpoints[-1] / TOPOLOGY
        return path / TOPOLOGY if (path / MANIFEST).exists() else path
