"""The devices of several processes, which check before each program that they are in step."""

import inspect
import os
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import jax

from oarlock.base.errors import ArgumentError
from oarlock.distributed.agreement import TEAM
from oarlock.distributed.arrays import checksum, packed, unpacked
from oarlock.distributed.dealing import Dealer
from oarlock.distributed.errors import ProcessError
from oarlock.distributed.mesh import Layout
from oarlock.parameters.store import Store
from oarlock.readers.transforms.sharding import new_split
from oarlock.trainer.data.feeder import Feeder
from oarlock.trainer.data.global_batch import TeamFeeder
from oarlock.trainer.devices.many import ManyDevices, MeshProgram
from oarlock.trainer.devices.one import Placement, Source, Weights
from oarlock.trainer.metrics import Figures
from oarlock.trainer.rules.averaging import AveragedWeights
from oarlock.trainer.runtime.model import Model

T = TypeVar("T")

_STEP = "a step"


class _Agreed:
    """The device arrays that are known to be equal in all processes, as a program's results are."""

    def __init__(self) -> None:
        self._arrays: WeakValueDictionary[int, Any] = WeakValueDictionary()

    def add(self, arrays: Iterable[Any]) -> None:
        for each in arrays:
            if isinstance(each, jax.Array):
                self._arrays[id(each)] = each

    def differing(self, place: str, arrays: Sequence[Any]) -> list[int]:
        """The positions of those `arrays` that some process has with other values."""

        def compare(positions: list[int]) -> list[Any]:
            sums = [checksum(arrays[at]) if at < len(arrays) else None for at in positions]
            return TEAM.meet(place, (positions, sums))

        doubtful = [at for at, each in enumerate(arrays) if self._is_doubtful(each)]
        heard = compare(doubtful)
        if any(theirs != doubtful for theirs, _ in heard):
            doubtful = sorted({at for theirs, _ in heard for at in theirs})
            heard = compare(doubtful)
        columns = zip(doubtful, *(sums for _, sums in heard), strict=True)
        different = [at for at, *sums in columns if len(set(sums)) > 1]
        if not different:
            self.add(arrays[at] for at in doubtful)
        return different

    def _is_doubtful(self, array: Any) -> bool:
        return id(array) not in self._arrays and getattr(array, "is_fully_addressable", True)


class _TeamProgram(MeshProgram):
    def __init__(self, agreed: _Agreed, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._agreed = agreed
        self._codes: dict[object, int] = {}

    def __call__(self, *arguments: Any) -> Any:
        jitted, joined = self._prepared(arguments)
        if jitted not in self._codes:
            self._codes[jitted] = zlib.crc32(jitted.lower(*joined).as_text().encode())
        # The feeder has seen to the batch.
        others = jax.tree.leaves([each for at, each in enumerate(arguments) if at != self._batch])
        if different := self._agreed.differing(_STEP, [self._codes[jitted], *others]):
            raise ProcessError(
                "The processes would run different programs. Give each the same topology, and the "
                "same update equation with the same settings."
                if different[0] == 0
                else "The processes would go on with different numbers, and so drift apart. A "
                "learning rate must change in every process at the same event, and an update "
                "equation's random numbers need a seed. Weights can be written in one process "
                "alone only by a handler, during its event."
            )
        results = self._map_results(self._layout.parted, self._layout.run(jitted, *joined))
        self._agreed.add(jax.tree.leaves(results))
        return results


class ManyProcesses(ManyDevices):
    """The same number of devices from every process of the run."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self.dealers = {mixed: Dealer(layout, mixed=mixed) for mixed in (False, True)}
        self._agreed = _Agreed()
        self._connected = False
        self._wholes: dict[Any, Callable[..., Any]] = {}

    def jit(
        self, function: Callable[..., T], *, batch: int | None = None, updates: bool = False
    ) -> Callable[..., T]:
        return _TeamProgram(self._agreed, self._layout, function, batch, updates)

    def readable(self, state: Any) -> Any:
        return jax.tree.map(self._whole, state)

    def begin(self, model: Model, store: Store, settings: dict[str, Any]) -> None:
        """Refuse `settings` that differ between processes, and give all the root's weights."""
        config = model.graph.config.SerializeToString(deterministic=True)
        facts = {**settings, "the topology's checksum": zlib.crc32(config)}
        with TEAM.together():
            TEAM.require_same("the start of train()", facts)
            self._connect()
            names = list(model.graph.parameters)
            with store.lock:
                for at in self._agreed.differing("the starting weights", store.peek(names)):
                    copy_weights(store, names[at], source=0)

    def measure(
        self,
        model: Model,
        weights: Weights,
        feeder: Feeder,
        reader: Source,
        source: str,
        *,
        by_user: bool,
    ) -> Figures:
        team_feeder = feeder if isinstance(feeder, TeamFeeder) else TeamFeeder(feeder, self.dealers)
        with new_split() as split:
            if by_user and not TEAM.all_come_to(f"the test in {_caller()}"):
                alone = Placement().measure(
                    model, weights, team_feeder.alone, reader, source, by_user=True
                )
                if split.seen:
                    raise ArgumentError(
                        "A test on readers.shard needs every process, but this one alone started "
                        "it. Call it in every process, or give it the whole reader."
                    )
                return alone
            self._connect()
            if isinstance(weights, AveragedWeights):
                # Each process works its averages out itself, and unlike machines round unlike.
                self._agreed.add(weights.peek(list(model.graph.parameters)))
            return super().measure(model, weights, team_feeder, reader, source, by_user=by_user)

    def _connect(self) -> None:
        """Directly after a meeting."""
        if not self._connected:
            self._layout.connect()
            self._connected = True

    def _whole(self, array: Any) -> Any:
        if getattr(array, "is_fully_addressable", True):
            return array
        sharding = self._layout.sharding(array)
        if sharding not in self._wholes:
            self._wholes[sharding] = jax.jit(lambda each: each, out_shardings=sharding)
        TEAM.meet("the optimizer's state")
        return self._layout.parted(self._layout.run(self._wholes[sharding], array))


def copy_weights(store: Store, name: str, source: int) -> None:
    """Give every process the parameter as process `source` has it."""
    data = TEAM.broadcast(f"parameter {name!r}", source, lambda: packed({name: store.read(name)}))
    store.write(name, unpacked(data)[0][name])


def _caller() -> str:
    """Where the user's code called, which tells one test from another."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("oarlock.trainer"):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else "a thread"
