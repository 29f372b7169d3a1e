"""Standing in for Paddle's packages while a config or a data provider runs."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import invalidate_caches
from pathlib import Path
from types import ModuleType

from oarlock.compat import aliases

# sys.modules and sys.path belong to the whole process.
_lock = threading.RLock()


@contextmanager
def paddle_importable(folder: Path) -> Iterator[None]:
    """Let the block import Paddle's modules, and those in `folder` and in the current one.

    Afterwards they are all forgotten, so that the next config gets its own. A real Paddle that
    was imported is put back.
    """
    with _lock, aliases.importable(aliases.PADDLE):
        before, path = set(sys.modules), list(sys.path)
        own = [str(folder.absolute()), str(Path.cwd())]
        sys.path[:0] = own
        invalidate_caches()
        # Cached bytecode is trusted for a file that changes within a second and keeps its size.
        caches, sys.dont_write_bytecode = sys.dont_write_bytecode, True
        try:
            yield
        finally:
            folders = {Path(each).resolve() for each in (*own, *(set(sys.path) - set(path)))}
            new = {name: sys.modules[name] for name in set(sys.modules) - before}
            local = {name for name in new if "." not in name and _is_in(new[name], folders)}
            for name in new:
                if name.partition(".")[0] in local:
                    del sys.modules[name]
            sys.path[:], sys.dont_write_bytecode = path, caches


def _is_in(module: ModuleType, folders: set[Path]) -> bool:
    spec = getattr(module, "__spec__", None)
    places = spec and (spec.submodule_search_locations or [spec.origin or "/"])
    return any(Path(each).parent.resolve() in folders for each in places or ())
