"""What one process alone can learn of the others, by requests on the side channel.

The answers come from a thread, so a request starts no collective. A process that is asked for its
shards may have begun the next step, which leaves them as they are until all have joined it.
"""

import os
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from oarlock.base.ranks import rank
from oarlock.base.shards import Box, LazyArray, box_of, from_pieces, shape_of
from oarlock.distributed import side_channel
from oarlock.distributed.errors import ProcessError, lost_peer
from oarlock.distributed.progress import Position, Progress, Stage
from oarlock.distributed.serving import Holders
from oarlock.distributed.side_channel import Address, Reply


@dataclass
class Written:
    """The weights that a quiet process has written at one event."""

    arrays: dict[str, NDArray[Any]]


class Peers:
    """Both ends of the side channel.

    Attributes:
        addresses: Each process's, once they are known.
        written: What this process offers of that, by the event's position.
    """

    def __init__(self) -> None:
        self.progress, self.holders = Progress(), Holders()
        self.addresses: Sequence[Address] = ()
        self.written: WeakValueDictionary[Position, Written] = WeakValueDictionary()

    def own_address(self) -> Address:
        """This process listens from the first call on."""
        return self.addresses[rank()] if self.addresses else side_channel.listen(self._reply_to)

    def some_have_gone_on(self) -> bool:
        """In a quiet event: whether another process has left it, or ends up doing so."""
        self.progress.note_pause(Stage.ASKING)
        return Stage.GONE_ON in self._stages(self.progress.position, Stage.ASKING)

    def all_go_on(self) -> bool:
        """After a quiet event with something to say: whether that must wait until the step.

        All that ask get the same answer. If it is yes, every process has finished the event.
        """
        self.progress.note_pause(Stage.FINISHED)
        stages = set(self._stages(self.progress.position, Stage.FINISHED))
        return Stage.GONE_ON in stages and Stage.AT_STEP not in stages

    def have_followed(self) -> bool:
        """Whether all leave the events that this one has left. If not, one waits at the step."""
        here = self.progress.position
        latest = here._replace(left_out=here.left_out - 1)
        return not here.left_out or Stage.AT_STEP not in self._stages(latest, Stage.GONE_ON)

    def written_at(self, event: Position) -> Iterator[tuple[str, NDArray[Any]]]:
        """What others have written at an event that this one has left. The first writer counts."""
        seen: set[str] = set()
        for other in range(len(self.addresses)):
            question = ["written", event]
            for name, dtype, shape in self._wait(other, question):
                if name not in seen and other != rank():
                    into = np.empty(shape, jnp.dtype(dtype))
                    self._wait(other, ["weight", event, name], into)
                    yield name, into
                seen.add(name)

    def whole(self, number: int, name: str, array: jax.Array) -> LazyArray:
        """All of a spread array, which the holder of that number offers under that name."""
        shape, dtype, sharding = array.shape, array.dtype, array.sharding

        def read_shard(owner: int, shard: Box, box: Box) -> NDArray[Any]:
            wanted = number, name, dtype.name, shard, box
            if owner == rank():
                values = self.holders.part(*wanted)
            else:
                into = np.empty(shape_of(box), dtype)
                request = ["shard", self.progress.position, *wanted]
                values = into if self._wait(owner, request, into) else None
            if values is None:
                raise unreadable(name, f"process {owner} no longer has its pool or its trainer")
            return values

        def read(box: Box) -> NDArray[Any]:
            self.holders.pin(number, name)
            pieces = [
                (shard, LazyArray(shape_of(shard), dtype, partial(read_shard, owner, shard)))
                for shard, owner in _owners(sharding, shape).items()
            ]
            return from_pieces(shape, dtype, pieces).read(box)

        return LazyArray(shape, dtype, read)

    def _stages(self, event: Position, least: Stage) -> Iterator[Stage]:
        """Each other process's, once it has come at least so far."""
        for other in range(len(self.addresses)):
            if other != rank():
                yield Stage(self._wait(other, ["stage", event, least]))

    def _wait(self, other: int, request: list[Any], into: NDArray[Any] | None = None) -> Any:
        """The first answer that is not None."""
        start, seconds = time.monotonic(), _patience()
        while True:
            try:
                answer = side_channel.ask(self.addresses[other], request, into, seconds)
            except OSError as error:
                raise lost_peer(error) from None
            if answer is not None:
                return answer
            if (waited := time.monotonic() - start) > seconds:
                raise ProcessError(
                    f"Process {rank()} has waited {seconds} seconds for process {other}, which is "
                    "busy or in a collective of your own. Call multihost_utils.sync_global_devices "
                    "in every process before such a collective."
                )
            time.sleep(min(0.0005 + waited / 10, 0.1))

    def _reply_to(self, question: str, position: list[int], *wanted: Any) -> Reply:
        """None says to ask again."""
        progress, at = self.progress, Position(*position)
        if question == "stage":
            stage = progress.stage_at(at)
            return stage if stage >= wanted[0] else None, None
        if question == "written":
            if progress.stage_at(at) < Stage.GONE_ON:
                return None, None
            arrays = self.written.get(at, Written({})).arrays
            return [(name, each.dtype.name, each.shape) for name, each in arrays.items()], None
        if question == "weight":
            return True, self.written[at].arrays[wanted[0]]
        if progress.position[:2] < at[:2]:
            return None, None
        number, name, dtype, *boxes = wanted
        values = self.holders.part(number, name, dtype, *(tuple(map(tuple, it)) for it in boxes))
        return values is not None, values


def unreadable(name: str, reason: str) -> ProcessError:
    """The error for a read of a spread parameter."""
    return ProcessError(
        f"Parameter {name!r} is sharded across processes, and {reason}. Read it in a handler, or "
        "from the checkpoint with parameters.load(folder)."
    )


def _patience() -> int:
    """The seconds that XLA waits for a busy process in a collective."""
    flags = os.environ.get("XLA_FLAGS", "")
    return int([30 * 60, *re.findall(r"--xla_cpu_collective_timeout_seconds=(\d+)", flags)][-1])


def _owners(sharding: Any, shape: tuple[int, ...]) -> dict[Box, int]:
    """For each shard, this process if it has it, and otherwise the next that does."""
    indices = sharding.devices_indices_map(shape)
    last_first = sorted(indices, key=lambda it: (it.process_index >= rank(), -it.process_index))
    return {box_of(indices[each], shape): each.process_index for each in last_first}
