"""A run's folder: what it remembers, and opening the model in it."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from oarlock import topology
from oarlock.base.errors import ArgumentError, CheckpointError, ConfigError, FileFormatError
from oarlock.base.files import as_path, file_errors, write_bytes
from oarlock.base.runs import LOG, MODEL, RECORD, WEIGHTS, list_checkpoints
from oarlock.base.urls import Location, as_location, is_same_file
from oarlock.parameters import ParameterPool
from oarlock.parameters.formats.choice import read_any
from oarlock.parameters.pool import load_at, pool_that_owns
from oarlock.proto import ModelConfig
from oarlock.runs.automatic import is_automatic
from oarlock.runs.feeds import Feeds
from oarlock.runs.flags import Settings
from oarlock.runs.format_1 import StoredFeed, feeds_of
from oarlock.runs.whole import feeds_in, statistics_in, whole
from oarlock.topology import files as topology_files
from oarlock.topology.compiler.graph import Graph
from oarlock.topology.migrations import migrated

FORMAT_VERSION = 2


@dataclass(frozen=True)
class Record:
    """The content of run.json.

    Attributes:
        settings: The remembered flags.
        data, test: The digests of the training samples, and of the latest test samples.
        finished: Whether the run has ever reached the passes that it was asked for.
        feeds: In format 1, what each data layer is fed. Since then the topology has that.
    """

    settings: Settings
    data: str
    test: str | None
    finished: bool = False
    feeds: dict[str, StoredFeed] | None = None

    def write(self, folder: Path) -> None:
        """Replace the file atomically."""
        content = {"format": 1, **asdict(self)}
        if self.feeds is None:
            content["format"] = FORMAT_VERSION
            del content["feeds"]
        text = json.dumps(content, indent=1)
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
        if version == 1:
            stored["feeds"] = {name: StoredFeed(**feed) for name, feed in stored["feeds"].items()}
        if version in (1, FORMAT_VERSION):
            return Record(**{**stored, "settings": {**stored["settings"]}})
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise FileFormatError(
            f"{path} is damaged, or is not oarlock's. Restore it: it says how the model was made."
        ) from error
    raise FileFormatError(
        f"{path} has format {version}, and this version of oarlock reads up to {FORMAT_VERSION}. "
        "Upgrade oarlock to read it."
    )


def record_to_resume(folder: Path, graph: Graph | None) -> Record | None:
    """The record of the run to go on with, or None if a new one may start, which loses nothing.

    `graph` is the user's topology, or None for an automatic one.
    """
    with file_errors("train in", folder):
        if not folder.exists():
            return None
        if not folder.is_dir():
            raise ArgumentError(f"--out must be a folder, but {folder} is a file.")
    record, resumes = read_record(folder), bool(list_checkpoints(folder))
    other_model = (folder / MODEL).exists() and not _is_of(topology.load(folder / MODEL), graph)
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


def _is_of(stored: ModelConfig, graph: Graph | None) -> bool:
    if graph is None:
        return is_automatic(stored)
    config = whole(graph, feeds_in(stored))
    return migrated(stored, config) == config


@dataclass(frozen=True)
class Trained:
    """A model with its weights, and the record of its run if it has one. It is then whole."""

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
    pool = pool_that_owns(stored.arrays) if stored and weights is None else load_at(source)
    if run is None or record is None:
        return Trained(config, pool, record)
    graph = Graph(config)
    feeds = feeds_of_run(run, record)
    fed = [name for name, data in graph.inputs.items() if data.conf.HasField("input_type")]
    if unknown := [name for name in fed if name not in feeds]:
        raise ConfigError(f"The run in {run} has no data layer {unknown[0]!r}, which {path} has.")
    config = whole(graph, feeds)
    if lacking := {name: it for name, it in statistics_in(config).items() if name not in pool}:
        pool = pool_that_owns({**pool, **lacking})
    return Trained(config, pool, record)


def feeds_of_run(run: Location, record: Record) -> Feeds:
    """How a run of either format feeds its data layers."""
    config = topology_files.load_at(run)
    if record.feeds is None:
        return feeds_in(config)
    return feeds_of(record.feeds, Graph(config), record.settings.get("missing"))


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
