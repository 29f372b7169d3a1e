"""What has been done to each pool in this process, so that a resume never undoes it unseen."""

import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from oarlock.parameters.store import Store


class Visit(NamedTuple):
    """How a pool was left by the latest `train()` with some folder.

    Attributes:
        steps, edits: Its counts then.
        trained_by: The clock of that call's trainer, if it trained.
        num_passes: What that call asked for.
        stopped_with: If a handler ended it, its stage with the settings as it left them.
        stops: How many of the run's stopped calls the script has been through.
    """

    steps: int
    edits: int | None
    trained_by: object
    num_passes: int
    stopped_with: dict[str, Any] | None
    stops: int


@dataclass
class Lineage:
    """A pool's past.

    Attributes:
        steps: The batches that went into its weights, by any trainer, since it was made or loaded.
        visits: By checkpoint folder.
    """

    steps: int = 0
    visits: dict[str, Visit] = field(default_factory=dict)


# By identity, since a user's own pool may be unhashable.
_KNOWN: dict[int, tuple[Any, Lineage]] = {}


def lineage_of(store: Store) -> Lineage:
    """It lasts as long as the pool."""
    if (key := id(store.owner)) not in _KNOWN:
        _KNOWN[key] = weakref.ref(store.owner, lambda _: _KNOWN.pop(key, None)), Lineage()
    return _KNOWN[key][1]
