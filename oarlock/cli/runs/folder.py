"""A run's folder: what it remembers, and opening the model in it."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from oarlock import topology
from oarlock.base.errors import ArgumentError, CheckpointError, ConfigError, FileFormatError
from oarlock.base.files import as_path, file_errors, write_bytes
from oarlock.base.runs import LOG, MODEL, RECORD, WEIGHTS, list_checkpoints
from oarlock.base.urls import Location, as_location, is_same_file
from oarlock.cli.runs.feeds import Feed, Feeds
from oarlock.cli.runs.flags import Settings
from oarlock.parameters import ParameterPool
from oarlock.parameters.formats.choice import read_any
from oarlock.parameters.pool import load_at, pool_that_owns
from oarlock.proto import ModelConfig
from oarlock.topology import files as topology_files
from oarlock.topology.migrations import migrated

FORMAT_VERSION = 1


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


def read_record(folder: Location) -> Record | None:
    """The record of a folder that `oarlock train` wrote, and None for any other."""
    path = folder / RECORD
    with file_errors("read", path):
        if not path.exists():
            return None
        content = path.read_bytes()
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


def open_model(given: str | Path, weights: str | None = None) -> Trained:
    """The model in a folder, in a checkpoint, or in a topology's file with `weights`."""
    path = as_location(given)
    with file_errors("read", path):
        path.stat()
        is_folder = path.is_dir()
        in_checkpoint = is_folder and not (path / MODEL).exists()
    stored = read_any(path)[1] if in_checkpoint else None
    config = stored.topology if stored and stored.topology else topology_files.load_at(path)
    if weights is None and not is_folder:
        raise ArgumentError(f"{path} holds no weights. Name their file with --weights.")
    source = path if weights is None else as_location(weights)
    # How the inputs are prepared belongs to the weights, wherever the topology comes from.
    run = run_behind(source) or run_behind(path)
    record = None if run is None else read_record(run)
    fed = [each.name for each in config.layers if each.HasField("input_type")]
    if record and (unknown := [name for name in fed if name not in record.feeds]):
        raise ConfigError(f"The run in {run} has no data layer {unknown[0]!r}, which {path} has.")
    pool = pool_that_owns(stored.arrays) if stored and weights is None else load_at(source)
    return Trained(config, pool, record)


def run_behind(path: Location) -> Location | None:
    """The folder of `oarlock train` that `path` is, or is a model, weights or checkpoint of."""
    path = path.resolve()
    with file_errors("read", path):
        if path.name in (MODEL, WEIGHTS):
            path = path.parent
        if not (path / RECORD).exists() and path.name.startswith("checkpoint-"):
            path = path.parent
        return path if (path / RECORD).exists() else None


def output_path(given: str, *read: str | None) -> Path:
    """A file to write, which must not be one that the command reads or that a run consists of."""
    target, sources = as_path(given), [as_location(each) for each in read if each is not None]
    with file_errors("write", target):
        if not target.exists():
            return target
        if not target.is_file():
            raise ArgumentError(f"Cannot write {target}: it is not a plain file. Name a file.")
        inside = (each / name for each in sources for name in (RECORD, MODEL, WEIGHTS, LOG))
        if any(is_same_file(each, target) for each in (*sources, *inside)):
            raise ArgumentError(f"Writing {target} would destroy an input. Name another file.")
    return target
