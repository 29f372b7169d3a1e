"""Saving arrays that are spread over processes: each writes its own shards, if it has the folder.

The shards go into the unfinished checkpoint, which the root completes only once all are written.
"""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from oarlock.base.files import file_errors, sync
from oarlock.base.runs import shards_name
from oarlock.base.urls import Location, Url
from oarlock.distributed.group import ProcessGroup
from oarlock.parameters.checkpoints import OF_STATE, OF_WEIGHTS, Shards, hashed
from oarlock.parameters.files import on_host, weights_chunks
from oarlock.parameters.pieces import own_shards
from oarlock.trainer.checkpoints.contents import idle_prefixes, require_finite
from oarlock.trainer.checkpoints.folder import Folder
from oarlock.trainer.session import Session

_TAG = "the shards of a checkpoint"


def all_have(group: ProcessGroup, path: Location, folder: Folder | None) -> bool:
    """Whether every process finds the root's `folder` at its own `path`."""
    if folder is None:
        probe = path / group.all_gather(_TAG)[0]
        try:
            is_seen = probe.exists()
        except OSError:
            is_seen = False
        return all(group.all_gather(_TAG, is_seen))
    with folder.probe() as name:
        group.all_gather(_TAG, name)
        return all(group.all_gather(_TAG, True))


def write(
    session: Session,
    path: Location,
    folder: Folder | None,
    spread: Mapping[str, Any],
    arrays: dict[str, Any],
) -> Shards:
    """Write this process's file, straight from the devices. Every process must.

    Args:
        spread: As `contents.spread_arrays` gives them.
        arrays: The state's other arrays. Those that no rule has used join them, as zeros.
    """
    group = session.options.placement.group
    weights = {name: it for name, it in spread.items() if name.startswith(OF_WEIGHTS)}
    bad = _anywhere(group, weights, lambda values: ~np.isfinite(values))
    require_finite(session, min(bad, default="").removeprefix(OF_WEIGHTS))
    prefixes = tuple(OF_STATE + each for each in idle_prefixes(session))
    idle = {name: it for name, it in spread.items() if name.startswith(prefixes)}
    zeros = idle.keys() - _anywhere(group, idle, lambda values: values.reshape(-1).view(np.uint8))
    for name in sorted(zeros):
        zero = np.zeros((), idle[name].dtype)
        arrays[name.removeprefix(OF_STATE)] = np.broadcast_to(zero, idle[name].shape)
    kept = {name: each for name, each in spread.items() if name not in zeros}
    files = _written(group, path, folder.stage(session.clock.steps) if folder else None, kept)
    return Shards(files, {name: each.shape for name, each in kept.items()})


def _anywhere(group: ProcessGroup, arrays: Mapping[str, Any], test: Any) -> set[str]:
    """The names of those for which `test` holds somewhere in the shard of some process."""
    found = [
        name
        for name, array in arrays.items()
        if any(test(on_host(each)).any() for each in own_shards({name: array}).values())
    ]
    return {name for names in group.all_gather(_TAG, found) for name in names}


def _written(
    group: ProcessGroup, path: Location, staged: str | None, arrays: Mapping[str, Any]
) -> dict[str, str]:
    """The SHA-256 of each process's file. The root names the `staged` folder inside `path`."""
    target = path / group.all_gather(_TAG, staged)[0] / shards_name(group.rank)
    chunks = hashed(weights_chunks(own_shards(arrays)), digest := hashlib.sha256())
    with file_errors("write the checkpoint's shards to", target):
        if isinstance(target, Url):
            target.write_chunks(chunks)
        else:
            with target.open("wb") as file:
                file.writelines(chunks)
            sync(target)
    digests = group.all_gather(_TAG, digest.hexdigest())
    return {shards_name(rank): each for rank, each in enumerate(digests)}
