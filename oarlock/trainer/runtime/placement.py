"""Where the step runs: on one device, on several, or on those of several processes.

There is one program for all of them, which XLA shards by sample. So batch statistics, sequences and
sparse rows come out as on one device.
"""

import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from typing import Any, TypeVar

import jax

from oarlock.base.checks import flag
from oarlock.base.errors import ArgumentError
from oarlock.distributed.dealing import Dealer
from oarlock.distributed.group import SOLO, ProcessGroup
from oarlock.distributed.mesh import Devices, Layout, choose_devices
from oarlock.distributed.processes import WORLD
from oarlock.parameters.store import Place, Store
from oarlock.topology.compiler.graph import Graph
from oarlock.trainer.runtime.agreement import AgreedArrays, broadcast_weight
from oarlock.trainer.runtime.mesh_program import MeshProgram
from oarlock.trainer.runtime.preflight import CheckedJit

T = TypeVar("T")


class Placement:
    """Everything on JAX's default device.

    Attributes:
        group: The processes that have the devices.
        place: Moves a weight to them.
    """

    is_one_device = True
    group: ProcessGroup = SOLO
    place: Place | None = None

    def jit(
        self, function: Callable[..., T], *, batch: int, donates: bool = False
    ) -> Callable[..., T]:
        """Compile a function for the devices.

        Args:
            batch: The position of the batch among its arguments.
            donates: Its first argument and its first result are a TrainState, which is donated.
        """
        return CheckedJit(function, batch=batch, donates=donates)

    def begin(self, graph: Graph, store: Store, settings: dict[str, Any]) -> None:
        """Before training. Processes refuse `settings` that differ, and take the root's weights."""
        # Weights that another trainer left on its devices would draw this one there.
        store.recall()

    def readable(self, opt_state: Any) -> Any:
        """A rule's state, such that the host can read it. Every process must ask."""
        return opt_state

    def making_state(self) -> AbstractContextManager[Any]:
        """Surrounds the making of whole arrays that the first step will put in their places."""
        return nullcontext()


class MeshPlacement(Placement):
    """Several devices, the same number from each process, which share every batch.

    Attributes:
        agreed: With several processes, what checks that they hold the same arrays.
        dealers: For batches that mix the processes' rows, and for those that do not.
    """

    is_one_device = False

    def __init__(self, layout: Layout) -> None:
        self.group = WORLD if layout.processes > 1 else SOLO
        self.place = layout.placed
        self.agreed = AgreedArrays(self.group)
        self.dealers = {mixed: Dealer(layout, mixed=mixed) for mixed in (False, True)}
        self._layout = layout
        self._connected = False
        self._gathers: dict[Any, Callable[..., Any]] = {}

    def jit(
        self, function: Callable[..., T], *, batch: int, donates: bool = False
    ) -> Callable[..., T]:
        return MeshProgram(self._layout, self.group, self.agreed, function, batch, donates)

    def begin(self, graph: Graph, store: Store, settings: dict[str, Any]) -> None:
        if self.group.size == 1:
            return
        config, names = graph.config.SerializeToString(deterministic=True), list(graph.parameters)
        facts = {**settings, "the topology's checksum": zlib.crc32(config)}
        with self.group.together():
            self.group.require_same("the start of train()", facts)
            self.connect()
            with store.lock:
                weights = list(store.get(names, self.place).values())
                for at in self.agreed.differing("the starting weights", weights):
                    broadcast_weight(self.group, store, names[at], source=0)

    def connect(self) -> None:
        """Open the connections between processes, directly after an all-gather."""
        if not self._connected:
            self._layout.connect()
            self._connected = True

    def readable(self, opt_state: Any) -> Any:
        return jax.tree.map(self._gathered, opt_state)

    def making_state(self) -> AbstractContextManager[Any]:
        # It may not fit on one accelerator.
        with suppress(RuntimeError):
            host: AbstractContextManager[Any] = jax.default_device(
                jax.local_devices(backend="cpu")[0]
            )
            return host
        return nullcontext()

    def _gathered(self, array: Any) -> Any:
        if getattr(array, "is_fully_addressable", True):
            return array
        sharding = self._layout.sharding(array)
        if sharding not in self._gathers:
            self._gathers[sharding] = jax.jit(lambda each: each, out_shardings=sharding)
        self.group.all_gather("the optimizer's state")
        return self._layout.parted(self._layout.run(self._gathers[sharding], array))


ONE_DEVICE = Placement()


def placement_for(devices: Devices | None, shard_weights: bool) -> Placement:
    """Check the two arguments. Equal ones give the same object, so that compiles are shared."""
    shards = flag("shard_weights", shard_weights)
    if devices is None:
        if shards:
            raise ArgumentError("shard_weights needs several devices. Pass devices='all' too.")
        return ONE_DEVICE
    rows = choose_devices(devices)
    if rows == [jax.local_devices()[:1]]:
        return ONE_DEVICE
    return _on_mesh(tuple(map(tuple, rows)), shards)


@cache
def _on_mesh(rows: tuple[tuple[Any, ...], ...], shards: bool) -> MeshPlacement:
    return MeshPlacement(Layout(rows, shards=shards))
