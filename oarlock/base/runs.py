"""What the things in a run's folder are called, and finding its checkpoints."""

import os
import re
from collections.abc import Iterable

from oarlock.base.files import file_errors
from oarlock.base.urls import Location, Url

FILES = MANIFEST, WEIGHTS, ARRAYS, TOPOLOGY = (
    "manifest.json",
    "weights.safetensors",
    "state.safetensors",
    "topology.pb",
)
"""Those of one checkpoint."""

RECORD, MODEL, LOG = "run.json", "model.pbtxt", "log.csv"
"""What `oarlock train` keeps beside its checkpoints, with weights."""

CHECKPOINT = re.compile(r"checkpoint-(\d+)-step-(\d+)")
BASE = re.compile(r"frozen-\d+\.safetensors")
SHARDS = re.compile(r"shards-\d+\.safetensors")
RESCUED = re.compile(r"rescued-step-\d+\.safetensors")


def entries(folder: Location) -> dict[str, bool]:
    """For each name in a folder, whether it is a folder."""
    with file_errors("read", folder):
        if isinstance(folder, Url):
            return folder.entries()
        # An entry knows its type from the listing, so one that is pruned just now still counts.
        with os.scandir(folder) as found:
            return {each.name: each.is_dir() for each in found}


def list_checkpoints(folder: Location) -> list[Location]:
    """A run's checkpoints, oldest first. At a URL, one that has no manifest is not yet one."""
    named = named_as_checkpoints(folder)
    if not isinstance(folder, Url):
        return named
    with file_errors("read", folder):
        while not (whole := [each for each in named if (each / MANIFEST).exists()]):
            # A live run may have replaced them all since they were listed.
            if named == (named := named_as_checkpoints(folder)):
                break
    return whole


def named_as_checkpoints(folder: Location) -> list[Location]:
    """The folders in `folder` that have a checkpoint's name, oldest first."""
    names = [name for name, is_dir in entries(folder).items() if is_dir]
    return [folder / name for name in sorted(filter(CHECKPOINT.fullmatch, names), key=_serial)]


def holds_checkpoint(folder: Location) -> bool:
    """Whether `folder` is a checkpoint or a run's folder, whole or not."""
    return (folder / MANIFEST).exists() or bool(list_checkpoints(folder))


def is_the_commands(folder: Location) -> bool:
    """Whether `oarlock train` made this run's folder, even if its record has been lost."""
    names = entries(folder).keys()
    return RECORD in names or names >= {MODEL, WEIGHTS, LOG}


def checkpoint_name(earlier: Iterable[Location], step: int) -> str:
    """A name that sorts after the `earlier` checkpoints, even those of the same or a later step."""
    serial = max((_serial(each.name) for each in earlier), default=0) + 1
    return f"checkpoint-{serial:06}-step-{step}"


def base_name(taken: Iterable[str]) -> str:
    """A name for a file of frozen weights, after any that are `taken`."""
    serial = max(map(_serial, filter(BASE.fullmatch, taken)), default=0) + 1
    return f"frozen-{serial:06}.safetensors"


def shards_name(rank: int) -> str:
    """That of the file in a checkpoint that one process writes its shards to."""
    return f"shards-{rank:05}.safetensors"


def is_checkpoint_file(name: str) -> bool:
    """Whether a file in a checkpoint is oarlock's own."""
    return name in FILES or bool(SHARDS.fullmatch(name))


def rescued_name(step: int) -> str:
    """That of the weights that an error has left, where no checkpoint could be made."""
    return f"rescued-step-{step}.safetensors"


def step_of(checkpoint: str) -> int:
    """The step in a checkpoint's name."""
    return int(checkpoint.rpartition("-")[2])


def _serial(name: str) -> int:
    return int(re.split(r"[-.]", name)[1])
