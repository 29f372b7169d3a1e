"""Where the step runs: on one device, on several, or on those of several processes.

There is one program for all of them, which XLA shards by sample. So batch statistics, sequences and
sparse rows come out as on one device.
"""

import zlib
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from oarlock.backend.device import is_cpu
from oarlock.base.errors import ArgumentError
from oarlock.base.shards import LazyArray, held_here, is_spread, spreads
from oarlock.distributed.arrays import checksum
from oarlock.distributed.dealing import Dealer
from oarlock.distributed.errors import ProcessError
from oarlock.distributed.group import SOLO, ProcessGroup
from oarlock.distributed.mesh import Devices, Layout, choose_mesh
from oarlock.distributed.processes import WORLD
from oarlock.parameters.placing import placed
from oarlock.parameters.store import DeviceStore, Place, Store
from oarlock.proto.shapes import parameter_shape
from oarlock.topology.compiler.graph import Graph
from oarlock.trainer.runtime.agreement import AgreedArrays, broadcast_weight
from oarlock.trainer.runtime.mesh_program import MeshProgram, Vote
from oarlock.trainer.runtime.preflight import CheckedJit
from oarlock.trainer.runtime.sharding import (
    Patterns,
    Specs,
    WeightSharding,
    checked_patterns,
    specs_for,
)
from oarlock.trainer.step.state import TrainState

ShardWeights = bool | Mapping[str, PartitionSpec]

T = TypeVar("T")


class Placement:
    """Everything on JAX's default device.

    Attributes:
        group: The processes that have the devices.
        weights, place: The shardings of a mesh, and what gives that of one weight.
    """

    is_one_device = True
    group: ProcessGroup = SOLO
    weights: WeightSharding | None = None
    place: Place | None = None

    def of(self, graph: Graph) -> "Placement":
        """The one for this model. Equal ones are the same object, so that compiles are shared."""
        return self

    def spread_names(self, graph: Graph) -> list[str]:
        """The weights of which some process holds only a part."""
        return []

    def sent(self, batch: list[Any]) -> list[Any]:
        """Start moving a batch to the devices. The CPU's computes on the host's own memory."""
        return batch if is_cpu() else jax.device_put(batch)

    def jit(
        self,
        function: Callable[..., T],
        *,
        batch: int,
        donates: bool = False,
        kept: Collection[str] = (),
    ) -> Callable[..., T]:
        """Compile a function for the devices.

        Args:
            batch: The position of the batch among its arguments.
            donates: Its first argument and its first result are a TrainState, which is donated.
            kept: The spread weights in that state, which are not donated.
        """
        return CheckedJit(function, batch=batch, donates=donates)

    def begin(self, graph: Graph, store: Store, settings: dict[str, Any]) -> None:
        """Before training. Processes refuse `settings` that differ, and take the root's weights."""
        # Weights that another trainer left on its devices would draw this one there.
        store.recall()

    def share(self, graph: Graph, store: Store) -> None:
        """Before weights are placed: offer the shards, and refuse weights that differ.

        Every process must.
        """

    def readable(self, arrays: Any) -> Any:
        """A pytree, such that the host can read it. Every process must ask."""
        return arrays

    def note_result(self, state: TrainState) -> None:
        """Before a state that may come from a step is taken apart."""

    def in_use(self) -> AbstractContextManager[Any]:
        """Surrounds a call of `train` or `test`."""
        return nullcontext()

    def loaded(self, state: TrainState) -> TrainState:
        """With those arrays on the devices that a checkpoint has left in its files."""
        return state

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
    weights: WeightSharding

    def __init__(self, mesh: Mesh, patterns: Patterns, specs: Specs) -> None:
        used = () if isinstance(patterns, bool) else [axes for _, axes in patterns]
        self.layout = layout = Layout(mesh, {name for it in used for each in it for name in each})
        self.group = WORLD if layout.processes > 1 else SOLO
        self.weights = WeightSharding(mesh, specs)
        self.place = self.weights.of_weight
        self.agreed, self.vote = AgreedArrays(self.group), Vote(layout)
        self.dealers = {mixed: Dealer(layout, mixed=mixed) for mixed in (False, True)}
        self._patterns = patterns
        self._connected = False

    def of(self, graph: Graph) -> Placement:
        mesh = self.layout.mesh
        return _on_mesh(mesh, self._patterns, specs_for(graph, self._patterns, mesh))

    def spread_names(self, graph: Graph) -> list[str]:
        if self.group.size == 1:
            return []
        shapes = ((name, parameter_shape(each)) for name, each in graph.parameters.items())
        return [name for name, it in shapes if spreads(self.weights.of_weight(name, it), it)]

    def sent(self, batch: list[Any]) -> list[Any]:
        sent: list[Any] = self.layout.sent(batch)
        return sent

    def jit(
        self,
        function: Callable[..., T],
        *,
        batch: int,
        donates: bool = False,
        kept: Collection[str] = (),
    ) -> Callable[..., T]:
        shared = self.layout, self.weights, self.group, self.agreed, self.vote
        return MeshProgram(*shared, function, batch, donates, kept)

    def begin(self, graph: Graph, store: Store, settings: dict[str, Any]) -> None:
        if self.group.size == 1:
            return
        config, names = graph.config.SerializeToString(deterministic=True), list(graph.parameters)
        mesh = self.layout.mesh
        facts = {
            **settings,
            "the topology's checksum": zlib.crc32(config),
            "the mesh": f"{dict(mesh.shape)}, order {checksum(mesh.device_ids)}",
            "shard_weights": repr(self._patterns),
        }
        with self.group.together(), store.lock:
            self.group.require_same("the start of train()", facts)
            self._share(graph, store)
            differing = self._differing(names, lambda name: self._mark(store, name))
            for name in names:
                if name in differing:
                    broadcast_weight(self.group, store, name, source=0)
                self.agreed.add(store.get([name], self.place).values())

    def share(self, graph: Graph, store: Store) -> None:
        if not (names := self.spread_names(graph)):
            return
        if isinstance(store, DeviceStore) and store.gather is None:
            self._share(graph, store)
        # Once each process has cut its shards from its own copy, no difference would show.
        with store.lock:
            names = self._differing(names, lambda name: self._mark(store, name))
            if names and (names := self._differing(names, lambda name: checksum(store.peek(name)))):
                raise ProcessError(
                    f"Parameter {names[0]!r} differs between the processes. Write it in all, or in "
                    "a handler. What that writes reaches the others only after its event."
                )

    def _differing(self, names: list[str], mark: Callable[[str], int | str]) -> list[str]:
        heard = self.group.all_gather("the comparing of weights", list(map(mark, names)))
        return [name for name, *marks in zip(names, *heard, strict=True) if len(set(marks)) > 1]

    def _share(self, graph: Graph, store: Store) -> None:
        WORLD.open_side_channel()
        self.connect()
        own = store if isinstance(store, DeviceStore) else None
        # One that has borrowed or written all its spread weights still has shards that others lack.
        has_shards = bool(own and any(map(own.is_spread, own.names())))
        some_have = any(self.group.all_gather("the sharding of the weights", has_shards))
        if own and (some_have or self.spread_names(graph)):
            own.gather = WORLD.share(own, own.offered)

    def _mark(self, store: Store, name: str) -> int | str:
        """It is the same in all processes only if the weight is."""
        if isinstance(store, DeviceStore) and store.is_spread(name):
            return "spread"
        value = store.peek(name)
        return (value.recipe if isinstance(value, LazyArray) else None) or checksum(value)

    def connect(self) -> None:
        """Open the connections between processes, directly after an all-gather."""
        if not self._connected:
            self.layout.connect()
            self._connected = True

    def readable(self, arrays: Any) -> Any:
        return jax.tree.map(_readable, arrays)

    def note_result(self, state: TrainState) -> None:
        self.agreed.add_results(state)

    def in_use(self) -> AbstractContextManager[Any]:
        # Under a mesh that the script has made the current one, JAX refuses arrays of any other.
        return jax.set_mesh(None)

    def loaded(self, state: TrainState) -> TrainState:
        def load(leaf: Any, sharding: Any) -> Any:
            return placed(leaf, sharding) if isinstance(leaf, LazyArray) else leaf

        result: TrainState = jax.tree.map(load, state, self.weights.of_state(state))
        return result

    def making_state(self) -> AbstractContextManager[Any]:
        # It may not fit on one accelerator.
        with suppress(RuntimeError):
            host: AbstractContextManager[Any] = jax.default_device(
                jax.local_devices(backend="cpu")[0]
            )
            return host
        return nullcontext()


def _readable(array: Any) -> Any:
    if is_spread(array):
        return WORLD.gather("reading a sharded array", array)
    array = held_here(array)
    return np.asarray(array) if isinstance(array, LazyArray) else array


ONE_DEVICE = Placement()


def placement_for(devices: Devices | None, shard_weights: ShardWeights) -> Placement:
    """Check the two arguments. `of` then fits the result to a model."""
    mesh = None if devices is None else choose_mesh(devices)
    patterns = checked_patterns(shard_weights, mesh)
    if mesh is None:
        if patterns:
            raise ArgumentError("shard_weights needs several devices. Pass devices='all' too.")
        return ONE_DEVICE
    if list(mesh.devices.flat) == jax.local_devices()[:1] and isinstance(patterns, bool):
        return ONE_DEVICE
    return _on_mesh(mesh, patterns, patterns is True)


@cache
def _on_mesh(mesh: Mesh, patterns: Patterns, specs: Specs) -> MeshPlacement:
    return MeshPlacement(mesh, patterns, specs)
