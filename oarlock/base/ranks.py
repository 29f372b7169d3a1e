"""Which of a run's processes this is. A process that has joined no others is the root of one."""

import os

_place = 0, 1
_pid: int | None = None


def rank() -> int:
    """This process's number among those of the run, from 0.

    Example:
        >>> from oarlock import distributed
        >>> distributed.rank()
        0
    """
    return _place[0]


def world_size() -> int:
    """How many processes the run has.

    Example:
        >>> from oarlock import distributed
        >>> distributed.world_size()  # 4 under `oarlock launch -n 4`
        1
    """
    return _place[1]


def is_root() -> bool:
    """Whether this is process 0, which alone reports and saves.

    Example:
        >>> from oarlock import distributed
        >>> if distributed.is_root():
        ...     print("One process prints this.")
        One process prints this.
    """
    return _place[0] == 0


def is_forked() -> bool:
    """Whether this is a child of the process that joined the run, whose rank it has inherited."""
    return _pid not in (None, os.getpid())


def take_place(number: int, count: int) -> None:
    """Record that this process has joined a run as `number` of `count`."""
    global _place, _pid
    _place, _pid = (number, count), os.getpid()
