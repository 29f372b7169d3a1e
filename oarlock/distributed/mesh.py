"""The devices of a run, and how arrays lie on them.

Between programs, each process holds its arrays on its own devices, whole, so that reading one
never involves another process. Only the optimizer's state may be sharded across processes.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Integral
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from oarlock.base.checks import describe, whole_number
from oarlock.base.errors import ArgumentError
from oarlock.distributed import joining
from oarlock.distributed.errors import lost_peer
from oarlock.distributed.exchange import connecting, spec_of

Devices = str | int | Sequence[Any]

_OWN = "own"
_ALL = ("processes", _OWN)
# Sharding a smaller array saves less than the bookkeeping costs.
LEAST_TO_SHARD = 256


def choose_devices(devices: Devices) -> list[list[Any]]:
    """The devices that the user asks for, in a row for each process that takes part."""
    joining.adopt()
    if isinstance(devices, Integral):
        return _by_count(whole_number("devices", devices))
    known = jax.devices()
    if isinstance(devices, str) and devices == "all":
        chosen = known
    elif isinstance(devices, list | tuple) and devices:
        chosen = [
            each
            if isinstance(each, jax.Device)
            else known[whole_number("A number in devices", each, least=0, most=len(known) - 1)]
            for each in devices
        ]
    else:
        raise ArgumentError(
            f"devices must be 'all', a count or a list from jax.devices(), got {describe(devices)}."
        )
    if len(set(chosen)) < len(chosen) or len({each.platform for each in chosen}) > 1:
        raise ArgumentError(f"devices must all differ, and be of one kind, got {chosen}.")
    rows = _by_process(chosen)
    if len(rows[jax.process_index()]) == len(chosen):
        return [chosen]
    if len(set(map(len, rows))) > 1:
        raise ArgumentError(
            "devices must hold the same number of devices from every process, but has "
            f"{list(map(len, rows))} from processes 0 to {len(rows) - 1}. Pass a count that the "
            "number of processes divides."
        )
    return rows


def _by_count(count: int) -> list[list[Any]]:
    if count == 1:
        return [jax.local_devices()[:1]]
    rows = _by_process(jax.devices())
    share, rest = divmod(count, len(rows))
    if rest:
        raise ArgumentError(
            f"devices={count} cannot be shared among {len(rows)} processes. Pass 'all', or a "
            f"multiple of {len(rows)}."
        )
    if share > (fewest := min(map(len, rows))):
        hint = f" For CPU devices, set JAX_NUM_CPU_DEVICES={share} before Python starts."
        raise ArgumentError(
            f"devices={count}, but JAX has only {fewest * len(rows)}."
            + hint * (jax.local_devices()[0].platform == "cpu")
        )
    return [row[:share] for row in rows]


def _by_process(devices: Sequence[Any]) -> list[list[Any]]:
    processes = range(jax.process_count())
    return [[each for each in devices if each.process_index == index] for index in processes]


def _lies_as(array: Any, sharding: Any) -> bool:
    if not isinstance(array, jax.Array):
        return False
    return array.sharding == sharding or array.sharding.is_equivalent_to(sharding, array.ndim)


class Layout:
    """Shardings on the devices of `rows`. With `shards`, weights and state are sharded.

    Attributes:
        whole, sample_sharding: Every device has all of an array, or some of its rows.
    """

    def __init__(self, rows: Sequence[Sequence[Any]], *, shards: bool) -> None:
        self.processes = len(rows)
        self._shards = shards
        self._own = rows[jax.process_index() if self.processes > 1 else 0]
        self._mesh = Mesh(np.array(rows), _ALL)
        self._own_mesh = Mesh(np.array([self._own]), _ALL)
        self.whole = NamedSharding(self._mesh, spec_of())
        self.sample_sharding = NamedSharding(self._mesh, spec_of(_ALL))
        self._known: dict[tuple[tuple[int, ...], bool], tuple[NamedSharding, Any]] = {}

    def sharding(self, array: Any, *, across: bool = False) -> NamedSharding:
        """That of an array in a program. Only one that may lie `across` processes does."""
        return self._shardings(array.shape, across)[0]

    def placed(self, array: Any) -> Any:
        """An array on this process's devices, as it is held between programs."""
        own = self._shardings(array.shape, False)[1]
        return array if _lies_as(array, own) else jax.device_put(array, own)

    def joined(self, array: Any, *, across: bool = False) -> Any:
        """An array that every process holds alike, as one array for a program."""
        sharding, own = self._shardings(array.shape, across)
        if _lies_as(array, sharding):
            return array
        if own is None:
            whole = np.array(array)
            return jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)
        placed = self.placed(array)
        return placed if self.processes == 1 else self._regrouped(placed, sharding)

    def parted(self, array: Any, *, across: bool = False) -> Any:
        """The inverse of `joined` for several processes. Shards across them stay as they are."""
        own = self._shardings(array.shape, across)[1]
        if own is None:
            return array
        return array.addressable_data(0) if len(self._own) == 1 else self._regrouped(array, own)

    def batch(self, array: Any) -> Any:
        """Each device's rows of an array. If they do not divide, each gets them all."""
        if isinstance(array, jax.Array) or len(array) % self._mesh.size:
            return array
        return jax.make_array_from_callback(array.shape, self.sample_sharding, array.__getitem__)

    def by_sample(self, array: jax.Array) -> Any:
        """In a program: have the devices share the work on these rows, evenly or not."""
        return jax.lax.with_sharding_constraint(array, self.sample_sharding)  # type: ignore[no-untyped-call]

    def run(self, program: Callable[..., Any], *arguments: Any) -> Any:
        """Start a program that spans processes, directly after an all-gather of the group."""
        try:
            results = program(*arguments)
            # On the CPU it shares connections with the next all-gather, and XLA does not always
            # keep two programs from using them at once.
            if self._own[0].platform == "cpu":
                jax.block_until_ready(results)  # type: ignore[no-untyped-call]
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if "Gloo" in str(error):
                raise lost_peer(error) from None
            raise
        return results

    def connect(self) -> None:
        """Open the connections that programs use, which fails if a process is long compiling."""
        ones = np.ones(self._mesh.devices.shape, np.float32)
        spread = NamedSharding(self._mesh, spec_of(*_ALL))
        array = jax.make_array_from_callback(ones.shape, spread, ones.__getitem__)

        @partial(jax.shard_map, mesh=self._mesh, in_specs=spread.spec, out_specs=spread.spec)
        def sums(part: jax.Array) -> jax.Array:
            for axes in (_ALL, *_ALL):
                part += jax.lax.psum(part, axes)  # type: ignore[no-untyped-call]
            return part

        with connecting():
            self.run(jax.jit(sums), array).block_until_ready()

    def _regrouped(self, array: Any, sharding: Any) -> Any:
        parts = [each.data for each in array.addressable_shards]
        return jax.make_array_from_single_device_arrays(array.shape, sharding, parts)

    def _shardings(self, shape: tuple[int, ...], across: bool) -> tuple[NamedSharding, Any]:
        """Over all devices, and over this process's. The latter is None if they do not hold all."""
        if (found := self._known.get((shape, across))) is None:
            spec = self._spec(shape, _ALL, self._mesh.size) if across else None
            if spec and self.processes > 1:
                own: Any = None
            else:
                spec = self._spec(shape, _OWN, len(self._own)) or spec_of()
                own = NamedSharding(self._own_mesh, spec)
                if self.processes > 1 and len(self._own) == 1:
                    own = jax.sharding.make_single_device_sharding(self._own[0])  # type: ignore[no-untyped-call]
            found = self._known[shape, across] = NamedSharding(self._mesh, spec), own
        return found

    def _spec(self, shape: tuple[int, ...], axes: Any, parts: int) -> Any:
        """Shard the longest axis that divides, if there is one."""
        dividing = [at for at, length in enumerate(shape) if length % parts == 0]
        if not (self._shards and parts > 1 and dividing and math.prod(shape) >= LEAST_TO_SHARD):
            return None
        return spec_of(*[None] * max(dividing, key=shape.__getitem__), axes)
