"""How much memory this process can have, so that what cannot fit is refused before it is tried.

Linux grants almost any allocation, and kills the process without a word when the pages are used.
"""

import ctypes
import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_ROOT = Path("/")
_TOO_SMALL_TO_ASK = 1 << 24


def shortfall(needed: int) -> str | None:
    """None if `needed` more bytes could fit, else a phrase of the form "needs ..., but ...".

    What other processes hold is not counted, so the answer does not change with the machine's load.
    """
    if needed < _TOO_SMALL_TO_ASK:
        return None
    room, bound = min(_bounds(), default=(sys.maxsize, "the address space"))
    if needed <= room:
        return None
    return f"needs {amount(needed)} of memory, but {bound} leaves {amount(max(room, 0))}"


def release_free_memory() -> None:
    """Have glibc give back what has been freed, which it would otherwise keep for small blocks."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def resident_peak() -> int:
    """The most bytes that this process has held in memory, or 0 where the system does not say."""
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return _figure("proc/self/status", "VmHWM")


def _bounds() -> Iterator[tuple[float, str]]:
    held = _figure("proc/self/status", "RssAnon")
    swap = _figure("proc/meminfo", "SwapTotal")
    # macOS grows its swap as it is needed, so there the installed memory is no limit.
    with suppress(AttributeError, OSError, ValueError):
        installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        if installed > 0:
            yield installed * (4 if sys.platform == "darwin" else 1) + swap - held, "this machine"
    if math.isfinite(limit := _cgroup_limit(swap)):
        yield limit - held, "the limit of this container or job (its cgroup)"
    if sys.platform == "linux":
        import resource

        if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            yield limit - _figure("proc/self/status", "VmSize"), "`ulimit -v`"


def _cgroup_limit(swap: int) -> float:
    """The tightest limit on memory and swap together, from this process's cgroup up to the root."""
    memory = both = swappable = math.inf
    for line in _text(_ROOT / "proc/self/cgroup").splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and "memory" not in controllers.split(","):
            continue
        # A container sees its own group at the root, and none of the folders that the line names.
        relative = Path(group.lstrip("/"))
        for each in (relative, *relative.parents):
            folder = _ROOT / "sys/fs/cgroup" / controllers / each
            memory = min(memory, _limit(folder / "memory.max"))
            memory = min(memory, _limit(folder / "memory.limit_in_bytes"))
            swappable = min(swappable, _limit(folder / "memory.swap.max"))
            both = min(both, _limit(folder / "memory.memsw.limit_in_bytes"))
    return min(both, memory + min(swap, swappable))


def _limit(path: Path) -> float:
    text = _text(path).strip()
    return int(text) if text.isdecimal() else math.inf


def _figure(file: str, name: str) -> int:
    found = re.search(rf"^{name}:\s*(\d+) kB", _text(_ROOT / file), re.MULTILINE)
    return 1024 * int(found[1]) if found else 0


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


def amount(size: float) -> str:
    """A number of bytes, for a message."""
    if size < 2**20:
        return f"{size:,.0f} bytes"
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.0f} MiB"
