"""A run's folder: what it remembers, and opening the model in it."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from oarlock import parameters, topology
from oarlock.base.errors import ArgumentError, CheckpointError, ConfigError, FileFormatError
from oarlock.base.files import as_path, file_errors, read_bytes, write_bytes
from oarlock.cli.runs.feeds import Feed, Feeds
from oarlock.cli.runs.flags import Settings
from oarlock.parameters import ParameterPool
from oarlock.parameters.checkpoints import list_checkpoints, read_newest
from oarlock.proto import ModelConfig
from oarlock.topology.migrations import migrated

FORMAT_VERSION = 1
RECORD, MODEL, WEIGHTS, LOG = "run.json", "model.pbtxt", "weights.safetensors", "log.csv"


@dataclass(frozen=True)
class Record:
    """The content of run.json.

    Attributes:
        settings: The remembered flags.
        feeds: What each data layer is fed.
        data, test: The digests of the training samples, and of the latest test samples.
        finished: Whether the run has ever reached the passes that it was asked for.
    """

    settings: Settings
    feeds: Feeds
    data: str
    test: str | None
    finished: bool = False

    def write(self, folder: Path) -> None:
        """Replace the file atomically."""
        text = json.dumps({"format": FORMAT_VERSION, **asdict(self)}, indent=1)
        write_bytes(folder / RECORD, f"{text}\n".encode())


def read_record(folder: Path) -> Record | None:
    """The record of a folder that `oarlock train` wrote, and None for any other."""
    path = folder / RECORD
    with file_errors("read", path):
        if not path.exists():
            return None
    content = read_bytes(path)
    try:
        stored = json.loads(content)
        version = stored.pop("format")
        if version == FORMAT_VERSION:
            feeds = {name: Feed(**feed) for name, feed in stored["feeds"].items()}
            return Record(**{**stored, "settings": {**stored["settings"]}, "feeds": feeds})
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise FileFormatError(
            f"{path} is damaged, or is not oarlock's. Restore it: it says how the model is fed."
        ) from error
    raise FileFormatError(
        f"{path} has format {version}, and this version of oarlock reads format {FORMAT_VERSION}. "
        "Upgrade oarlock to read it."
    )


def record_to_resume(folder: Path, config: ModelConfig) -> Record | None:
    """The record of the run to go on with, or None if a new one may start, which loses nothing."""
    with file_errors("train in", folder):
        if not folder.exists():
            return None
        if not folder.is_dir():
            raise ArgumentError(f"--out must be a folder, but {folder} is a file.")
    record, resumes = read_record(folder), bool(list_checkpoints(folder))
    other_model = (folder / MODEL).exists() and migrated(
        topology.load(folder / MODEL), config
    ) != config
    if record is None and resumes:
        problem = f"checkpoints, but no {RECORD} to say how they were trained"
    elif other_model and (resumes or record is None):
        problem = f"another topology, in {MODEL}"
    elif not resumes and (folder / WEIGHTS).exists() and (record is None or record.finished):
        problem = f"{WEIGHTS}, but no checkpoint to go on from"
    else:
        return record if resumes else None
    raise CheckpointError(
        f"{folder} holds {problem}. Choose another --out; to start from the weights that are "
        f"there, add --weights {folder}."
    )


@dataclass(frozen=True)
class Trained:
    """A model with its weights, and the record of its run if it has one."""

    config: ModelConfig
    pool: ParameterPool
    record: Record | None


def open_model(path: Path, weights: str | None = None) -> Trained:
    """The model in a folder, in a checkpoint, or in a topology's file with `weights`."""
    with file_errors("read", path):
        path.stat()
    if path.is_dir() and not (path / MODEL).exists():
        config = ModelConfig.FromString(read_newest(path).topology)
    else:
        config = topology.load(path / MODEL if path.is_dir() else path)
    if weights is None and not path.is_dir():
        raise ArgumentError(f"{path} holds no weights. Name their file with --weights.")
    source = path if weights is None else as_path(weights)
    # How the inputs are prepared belongs to the weights, wherever the topology comes from.
    run = run_behind(source) or run_behind(path)
    record = None if run is None else read_record(run)
    fed = [each.name for each in config.layers if each.HasField("input_type")]
    if record and (unknown := [name for name in fed if name not in record.feeds]):
        raise ConfigError(f"The run in {run} has no data layer {unknown[0]!r}, which {path} has.")
    return Trained(config, load_weights(source), record)


def run_behind(path: Path) -> Path | None:
    """The folder of `oarlock train` that `path` is, or is a model, weights or checkpoint of."""
    path = path.resolve()
    with file_errors("read", path):
        if path.name in (MODEL, WEIGHTS):
            path = path.parent
        if not (path / RECORD).exists() and path.name.startswith("checkpoint-"):
            path = path.parent
        return path if (path / RECORD).exists() else None


def load_weights(path: Path) -> ParameterPool:
    """A weight file, a folder's own one, or else whatever `parameters.load` finds in a folder."""
    with file_errors("read", path):
        own = (path / WEIGHTS).is_file() and (path / MODEL).is_file()
    return parameters.load(path / WEIGHTS if own else path)


def output_path(given: str, *read: str | None) -> Path:
    """A file to write, which must not be one that the command reads or that a run consists of."""
    target, sources = as_path(given), [as_path(each) for each in read if each is not None]
    with file_errors("write", target):
        if not target.exists():
            return target
        if not target.is_file():
            raise ArgumentError(f"Cannot write {target}: it is not a plain file. Name a file.")
        inside = (each / name for each in sources for name in (RECORD, MODEL, WEIGHTS, LOG))
        if any(each.exists() and each.samefile(target) for each in (*sources, *inside)):
            raise ArgumentError(f"Writing {target} would destroy an input. Name another file.")
    return target
