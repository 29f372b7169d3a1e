"""Which of a run's processes this is. A process that has joined no others is the root of one."""

_place = 0, 1


def rank() -> int:
    """This process's number among those of the run, from 0."""
    return _place[0]


def world_size() -> int:
    """How many processes the run has."""
    return _place[1]


def is_root() -> bool:
    """Whether this is process 0, which alone reports and saves."""
    return _place[0] == 0


def take_place(number: int, count: int) -> None:
    """Record that this process has joined a run as `number` of `count`."""
    global _place
    _place = number, count
