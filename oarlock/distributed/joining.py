"""Joining the other processes of a run, and parting from them without leaving any to wait."""

import atexit
import logging
import os
import sys
from contextlib import suppress
from types import TracebackType

from oarlock.base.ranks import take_place, world_size
from oarlock.distributed import addresses, user_collectives
from oarlock.distributed.errors import ProcessError
from oarlock.distributed.membership import Membership, from_environment, own_gpus

# A process that has been silent for this long is taken for dead, which ends the others.
_HEARTBEAT_SECONDS = 30
# One process may prepare data or export a model while the others wait for it.
_WEEK_IN_MINUTES = 7 * 24 * 60
# A worker that multiprocessing spawns runs the script again, with the job launcher's variables.
_JOINED_VARIABLE = "OARLOCK_JOINED_PID"

_exit_status = 1
_connected = False


def initialize(coordinator: str | None = None) -> None:
    """Join the other processes that `mpirun` or Slurm's `srun` started. Call it before using JAX.

    It does nothing under `oarlock launch`, in a process that was started alone, in a child of one
    that has joined, or a second time.

    Args:
        coordinator: "HOST:PORT" on the machine of process 0. By default it is the variable
            OARLOCK_COORDINATOR, or is worked out from the job.

    Example:
        >>> from oarlock import distributed
        >>> distributed.initialize()
        >>> distributed.rank(), distributed.world_size()  # in a process that was started alone
        (0, 1)
    """
    is_child = os.environ.get(_JOINED_VARIABLE) not in (None, str(os.getpid()))
    if world_size() > 1 or is_child or adopt():
        return
    member = from_environment(os.environ, coordinator)
    if member is not None and member.size > 1:
        connect(member)


def adopt() -> bool:
    """Take part in a run whose processes JAX itself has joined, if it has."""
    jax = sys.modules.get("jax")
    if _connected or jax is None or not jax.distributed.is_initialized():
        return False
    if jax.process_count() > 1:
        _enter(jax.process_index(), jax.process_count())
    return True


def connect(member: Membership) -> None:
    """Start JAX's distributed runtime, with every setting given so that it detects nothing."""
    import jax

    host = addresses.resolve(member.host)
    address = addresses.with_port(host, member.port)
    if member.rank == 0:
        addresses.check_can_listen(host, member.port)
    addresses.bypass_proxies(host)
    addresses.place_collectives(host, member.port)
    for name, value in {
        # That service would take SIGTERM for itself.
        "jax_enable_preemption_service": False,
        "jax_cpu_get_local_topology_timeout_minutes": _WEEK_IN_MINUTES,
        "jax_cpu_get_global_topology_timeout_minutes": _WEEK_IN_MINUTES,
    }.items():
        jax.config.update(name, value)  # type: ignore[no-untyped-call]
    try:
        jax.distributed.initialize(
            address,
            member.size,
            member.rank,
            own_gpus(member, os.environ.get("CUDA_VISIBLE_DEVICES")),
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
            heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
            shutdown_timeout_seconds=60 * _WEEK_IN_MINUTES,
        )
    except RuntimeError as error:
        if "before" in str(error):
            raise ProcessError(
                "JAX has computed something already, so this process can no longer join others. "
                "Call oarlock.distributed.initialize() at the top of the script."
            ) from None
        raise ProcessError(f"Cannot join the other processes at {address}: {error}") from None
    _enter(member.rank, member.size)
    user_collectives.watch()


def give_up(error: BaseException, status: int) -> None:
    """Tell the others that this process is about to end with `error` and this exit status."""
    global _exit_status
    _exit_status = status
    if _connected:
        from oarlock.distributed.processes import WORLD

        WORLD.part(error)


def _enter(rank: int, size: int) -> None:
    import jax

    global _connected
    _connected = True
    # With jax 0.12, a collective hangs if its program was compiled from another stack of calls in
    # another process. The stack is part of the program's fingerprint, which must be the same.
    jax.config.update("jax_traceback_in_locations_limit", 0)  # type: ignore[no-untyped-call]
    take_place(rank, size)
    os.environ[_JOINED_VARIABLE] = str(os.getpid())
    show = sys.excepthook

    def on_error(kind: type[BaseException], error: BaseException, at: TracebackType | None) -> None:
        show(kind, error, at)
        give_up(error, 1)

    sys.excepthook = on_error
    # It runs before JAX's own exit function, which waits for every process.
    atexit.register(_part, os.getpid())


def _part(pid: int) -> None:
    from oarlock.distributed.processes import WORLD

    if os.getpid() == pid and not WORLD.part(None):
        logging.shutdown()
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError, AttributeError):
                stream.flush()
        os._exit(_exit_status)
