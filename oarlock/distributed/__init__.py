"""Several processes as one run: joining them, and telling which of them this is."""

from oarlock.base.ranks import is_root, rank, world_size
from oarlock.distributed.errors import ProcessError
from oarlock.distributed.joining import initialize

__all__ = ["ProcessError", "initialize", "is_root", "rank", "world_size"]
