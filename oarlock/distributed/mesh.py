"""The devices of a run, and how batches lie on them."""

import math
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import combinations
from numbers import Integral
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding

from oarlock.base.checks import describe, whole_number
from oarlock.base.errors import ArgumentError
from oarlock.distributed import joining
from oarlock.distributed.errors import lost_peer
from oarlock.distributed.exchange import connecting, spec_of

Devices = str | int | Sequence[Any] | Mesh

_BATCH_AXIS = "data"


def choose_mesh(devices: Devices) -> Mesh:
    """The mesh that the user asks for, with axes along which XLA shards as it sees fit."""
    joining.adopt()
    if isinstance(devices, Mesh):
        _chosen(list(devices.devices.flat))
        grid, names = devices.devices, devices.axis_names
    else:
        grid, names = np.array(_chosen(devices)).ravel(), (_BATCH_AXIS,)
    return Mesh(grid, names, axis_types=(AxisType.Auto,) * len(names))


def _chosen(devices: Any) -> list[list[Any]]:
    """In a row for each process that takes part."""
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
            "devices must be 'all', a count, a list from jax.devices() or a mesh, got "
            f"{describe(devices)}."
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


class Layout:
    """A mesh, whose axis "data" splits batches. Without one, all do that are not `for_weights`.

    Attributes:
        whole, sample_sharding: Every device has all of an array, or some of its rows.
        parts: Into how many the rows are split.
    """

    def __init__(self, mesh: Mesh, for_weights: Collection[str] = ()) -> None:
        self.mesh = mesh
        self.processes = len({each.process_index for each in mesh.devices.flat})
        axes = tuple(name for name in mesh.axis_names if name not in for_weights)
        axes = (_BATCH_AXIS,) if _BATCH_AXIS in mesh.axis_names else axes
        self.whole = NamedSharding(mesh, spec_of())
        self.sample_sharding = NamedSharding(mesh, spec_of(axes or None))
        self._is_on_cpu = mesh.devices.flat[0].platform == "cpu"
        self.parts = math.prod(mesh.shape[name] for name in axes)

    def sent(self, batch: Sequence[Any]) -> list[Any]:
        """Each device's rows of a batch's arrays. If they do not divide, each gets them all."""

        def send(array: Any) -> Any:
            if isinstance(array, jax.Array):
                return array
            sharding = self.whole if len(array) % self.parts else self.sample_sharding
            return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

        return [it if isinstance(it, jax.Array) else jax.tree.map(send, it) for it in batch]

    def by_sample(self, array: jax.Array) -> Any:
        """In a program: have the devices share the work on these rows, evenly or not."""
        # XLA's padding of uneven rows is least reliable where other axes repeat them.
        if len(array) % self.parts and self.parts < self.mesh.size:
            return array
        return jax.lax.with_sharding_constraint(array, self.sample_sharding)  # type: ignore[no-untyped-call]

    def run(self, program: Callable[..., Any], *arguments: Any) -> Any:
        """Start a program that spans processes, where all are sure to start it."""
        try:
            results = program(*arguments)
            # On the CPU it shares connections with the next all-gather, and XLA does not always
            # keep two programs from using them at once.
            if self._is_on_cpu:
                # All results of a program are ready at once.
                jax.tree.leaves(results)[-1].block_until_ready()
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if "Gloo" in str(error):
                raise lost_peer(error) from None
            raise
        return results

    def connect(self) -> None:
        """Open the connections that programs use, which fails if a process is long compiling."""
        names, ones = self.mesh.axis_names, np.ones(self.mesh.devices.shape, np.float32)
        spread = NamedSharding(self.mesh, spec_of(*names))
        array = jax.make_array_from_callback(ones.shape, spread, ones.__getitem__)

        @partial(jax.shard_map, mesh=self.mesh, in_specs=spread.spec, out_specs=spread.spec)
        def sums(part: jax.Array) -> jax.Array:
            for count in range(len(names), 0, -1):
                for axes in combinations(names, count):
                    part += jax.lax.psum(part, axes)  # type: ignore[no-untyped-call]
            return part

        with connecting():
            self.run(jax.jit(sums), array).block_until_ready()
