"""Hearing of the user's own collectives, before they start.

They share Gloo's connections with the trainer's, and a process in one of each would wait for ever.
JAX has no hook for them, so its public functions get one. Their code is replaced, and not their
names, since a script may have imported those already.
"""

from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any


@cache
def watch() -> None:
    """From now on. All processes must call this before the same collective.

    Under the launcher it runs inside JAX's first import, when other modules may be half loaded.
    """
    import jax
    from jax.experimental import multihost_utils

    # `sync_global_devices`, `assert_equal` and `jax.device_put` use the first.
    _precede(multihost_utils.process_allgather, _before_collective)
    _precede(multihost_utils.broadcast_one_to_all, _before_collective)
    _precede(multihost_utils.host_local_array_to_global_array, _before_array)
    _precede(jax.make_array_from_process_local_data, _before_array)
    _precede(jax.make_array_from_callback, _before_array)
    _precede(jax.make_array_from_single_device_arrays, _before_array)


def _before_collective() -> None:
    from oarlock.distributed.processes import WORLD

    WORLD.before_users_collective()


def _before_array() -> None:
    from oarlock.distributed.processes import WORLD

    WORLD.before_users_array()


def _precede(function: Any, callback: Callable[[], None]) -> None:
    plain = FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
    plain.__kwdefaults__ = function.__kwdefaults__
    function.__code__, function.__wrapped__ = _preceded.__code__, plain
    function.__defaults__, function.__kwdefaults__ = None, {"_first": callback, "_then": plain}


def _preceded(*arguments: Any, _first: Any, _then: Any, **options: Any) -> Any:
    _first()
    return _then(*arguments, **options)
