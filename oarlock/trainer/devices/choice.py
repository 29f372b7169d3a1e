"""From the trainer's `devices` argument to a placement."""

import jax

from oarlock.base.checks import flag
from oarlock.base.errors import ArgumentError
from oarlock.distributed.mesh import Devices as Devices
from oarlock.distributed.mesh import Layout, choose_devices
from oarlock.trainer.devices.many import ManyDevices
from oarlock.trainer.devices.one import Placement
from oarlock.trainer.devices.team import ManyProcesses


def placement_for(devices: Devices | None, shard_weights: bool) -> Placement:
    """Check the two arguments, and give what runs on those devices."""
    cuts = flag("shard_weights", shard_weights)
    if devices is None:
        if cuts:
            raise ArgumentError("shard_weights needs several devices. Pass devices='all' too.")
        return Placement()
    rows = choose_devices(devices)
    if rows == [jax.local_devices()[:1]]:
        return Placement()
    return (ManyProcesses if len(rows) > 1 else ManyDevices)(Layout(rows, cuts=cuts))
