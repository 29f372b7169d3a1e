"""`.solverstate` files, in both of Caffe's formats."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from oarlock.base.errors import FileFormatError
from oarlock.base.files import read_bytes, write_bytes
from oarlock.compat.caffe.data.hdf5 import numbers_of, reading_hdf5, writing_hdf5
from oarlock.compat.caffe.models import is_hdf5
from oarlock.proto.blobs import blob_to_array, fill_blob
from oarlock.proto.caffe_pb2 import SolverState


class State(NamedTuple):
    """`history` has the first array of every learnable blob, and then any second one of each."""

    iter: int
    current_step: int
    learned_net: str
    history: Sequence[NDArray[Any]]


def write_state(state: State, path: Path) -> None:
    """Write it atomically."""
    if not is_hdf5(path):
        message = SolverState(
            iter=state.iter, current_step=state.current_step, learned_net=state.learned_net
        )
        for array in state.history:
            fill_blob(message.history.add(), array)
        write_bytes(path, message.SerializeToString())
        return
    with writing_hdf5(path) as file:
        file["iter"] = np.array([state.iter], np.int32)
        file["current_step"] = np.array([state.current_step], np.int32)
        # Caffe reads it as a C string, so it needs room for the closing zero.
        name = state.learned_net.encode()
        file["learned_net"] = np.array(name, f"S{len(name) + 1}")
        group = file.create_group("history")
        for at, array in enumerate(state.history):
            group[str(at)] = array


def read_state(path: Path) -> State:
    """Read one, whose suffix says which format it has."""
    state = _read_hdf5(path) if is_hdf5(path) else _read_binary(path)
    if state is None or min(state.iter, state.current_step) < 0:
        raise FileFormatError(
            f"{path} is not a whole .solverstate. To start from a .caffemodel, give that as the "
            "weights."
        )
    return state


def _read_binary(path: Path) -> State | None:
    try:
        message = SolverState.FromString(read_bytes(path))
    except DecodeError:
        return None
    # current_step is written last, so a file that was cut between two fields lacks it.
    whole = message.HasField("iter") and message.HasField("current_step")
    if not (whole and isinstance(message.learned_net, str)):
        return None
    history = [blob_to_array(blob, f"The history in {path}") for blob in message.history]
    return State(message.iter, message.current_step, message.learned_net, history)


def _read_hdf5(path: Path) -> State:
    with reading_hdf5(path, "a whole solver state") as file:
        iteration, step = (int(np.ravel(file[name][()])[0]) for name in ("iter", "current_step"))
        name = file["learned_net"][()].decode() if "learned_net" in file else ""
        count = len(file["history"])
        return State(
            iteration, step, name, [numbers_of(file[f"history/{at}"], path) for at in range(count)]
        )
