"""How much memory the arrays on each device take."""

from collections import Counter
from contextlib import suppress
from typing import Any

import jax

from oarlock.base.memory import resident_peak
from oarlock.parameters.store import bytes_on_host


def memory_stats() -> dict[str, dict[str, int]]:
    """`bytes_in_use` and `peak_bytes_in_use` for each of this process's devices, such as "cpu:0".

    An accelerator gives its allocator's figures, and these may have more keys. The CPU has no such
    figures, so its live JAX arrays are counted, with the weights that pools hold as NumPy arrays;
    its peak is the most memory that the whole process has held.
    """
    cpus = []
    with suppress(RuntimeError):
        cpus = jax.local_devices(backend="cpu")
    devices = list(dict.fromkeys([*jax.local_devices(), *cpus]))
    stats = {device: dict(device.memory_stats() or {}) for device in devices}
    counted = [device for device in devices if "bytes_in_use" not in stats[device]]
    held = _live_bytes({device.platform for device in counted})
    if cpus:
        held[cpus[0]] += bytes_on_host()
    for device in counted:
        peak = resident_peak() if device.platform == "cpu" else 0
        stats[device] = {"bytes_in_use": held[device], "peak_bytes_in_use": max(peak, held[device])}
    return {f"{device.platform}:{device.id}": stats[device] for device in devices}


def _live_bytes(platforms: set[str]) -> Counter[Any]:
    # Several arrays may be one buffer, and a replicated array is a buffer on each device.
    buffers = {}
    for platform in platforms:
        for array in jax.live_arrays(platform):  # type: ignore[no-untyped-call]
            # A training step on another thread may take the array at any moment.
            with suppress(RuntimeError):
                for shard in array.addressable_shards:
                    buffers[shard.device, shard.data.unsafe_buffer_pointer()] = shard.data.nbytes
    held: Counter[Any] = Counter()
    for (device, _), size in buffers.items():
        held[device] += size
    return held
