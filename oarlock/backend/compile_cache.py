"""Keeping compiled steps on disk, so that a second run starts sooner.

It is JAX's persistent cache, turned on only while oarlock compiles. The folder is private to the
user, since its files are run as machine code.
"""

import hashlib
import os
import platform
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache

MOST_BYTES = 256 << 20
_QUICKEST_SECONDS = 0.1
_PROCESSOR_FACTS = ("model name", "flags", "Features", "CPU part")

_settings_lock = threading.Lock()


def compiled(lowered: Any) -> Any:
    """`lowered.compile()`, from the cache if it is there. No fault of the cache makes it fail."""
    # One thread changes JAX's settings at a time. Another may then use the cache, or do without.
    if not _settings_lock.acquire(blocking=False):
        return lowered.compile()
    try:
        if (place := folder()) is None:
            return lowered.compile()
        with suppress(Exception), _caching_in(place):
            return lowered.compile()
        executable = lowered.compile()
        # So the cache was at fault, as when a kill has cut an entry short. JAX never replaces one.
        _trim(place.parent, 0)
        return executable
    finally:
        _settings_lock.release()


def folder() -> Path | None:
    """Where this machine's steps go. None if it is off, JAX has its own, or no place is safe."""
    chosen, settings = os.environ.get("OARLOCK_COMPILE_CACHE"), jax.config.values
    if chosen == "off" or os.name != "posix" or not settings["jax_enable_compilation_cache"]:
        return None
    if settings["jax_compilation_cache_dir"]:
        return None
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "oarlock", "compiled")
    try:
        place = Path(chosen or default).expanduser().resolve() / f"steps-{_processor()}"
        place.mkdir(0o700, parents=True, exist_ok=True)
        return place if _is_private(place) and os.access(place, os.W_OK) else None
    except (OSError, RuntimeError):
        return None


@cache
def _processor() -> str:
    """Machines may share a home, and XLA compiles for one processor and its number of cores."""
    try:
        with open("/proc/cpuinfo", encoding="utf-8", errors="replace") as lines:
            facts = [it for it in takewhile(str.strip, lines) if it.startswith(_PROCESSOR_FACTS)]
        cores = len(os.sched_getaffinity(0))
    except OSError:
        facts, cores = [], 0
    described = repr((facts or platform.node(), platform.machine(), cores))
    return hashlib.sha256(described.encode()).hexdigest()[:12]


def _is_private(place: Path) -> bool:
    """Whether no other user can read it, write to it, or put another folder in its place."""
    user, own = os.geteuid(), place.lstat()
    if own.st_uid != user or own.st_mode & 0o077:
        return False
    for above in map(Path.stat, place.parents):
        # Many systems give each user a group of their own, with the user's number.
        others = stat.S_IWOTH if above.st_gid == user else stat.S_IWOTH | stat.S_IWGRP
        is_open = above.st_mode & others and not above.st_mode & stat.S_ISVTX
        if is_open or above.st_uid not in (0, user):
            return False
    return True


@contextmanager
def _caching_in(place: Path) -> Iterator[None]:
    settings = {
        "jax_compilation_cache_dir": str(place),
        "jax_persistent_cache_min_compile_time_secs": _QUICKEST_SECONDS,
        "jax_raise_persistent_cache_errors": True,
    }
    before, changed = {name: jax.config.values[name] for name in settings}, place.stat().st_mtime_ns
    try:
        _update(settings)
        yield
    finally:
        _update(before)
    if place.stat().st_mtime_ns != changed:
        _trim(place.parent, MOST_BYTES)


def _update(settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)  # type: ignore[no-untyped-call]
    reset_cache()


def _trim(root: Path, room: int) -> None:
    """Keep the entries that were used last, of all machines. Others may be removing them too."""
    with suppress(OSError):
        entries = {path: path.stat() for path in root.glob("steps-*/*-cache")}
        for path, facts in sorted(entries.items(), key=lambda each: -each[1].st_atime):
            room -= facts.st_size
            if room <= 0:
                path.unlink(missing_ok=True)
