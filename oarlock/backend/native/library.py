"""Loading the library that suits this processor, and calling its kernels through XLA's FFI."""

import ctypes
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numpy as np

from oarlock.backend.native.build import FOLDER, instruction_sets, library_path
from oarlock.base.errors import ArgumentError, choices

PLAIN = "xla"
"""In place of an instruction set: XLA computes everything."""

_chosen: ContextVar[str | None] = ContextVar("instruction_set", default=None)


@cache
def loaded(instruction_set: str) -> ctypes.CDLL | None:
    """The library, if it is built and this processor runs it."""
    folder = Path(os.environ.get("OARLOCK_KERNEL_FOLDER", FOLDER))
    try:
        library = ctypes.CDLL(str(library_path(instruction_set, folder)))
    except OSError:
        return None
    return library if library.oarlock_is_supported() else None


def available() -> Iterator[str]:
    """The instruction sets that are built and that this processor runs, the quickest first."""
    return filter(loaded, instruction_sets())


def in_use() -> str:
    """The instruction set of the kernels that are traced now, or PLAIN."""
    if not (asked := _chosen.get() or os.environ.get("OARLOCK_KERNELS")):
        return next(available(), PLAIN)
    if asked != PLAIN and not (asked in instruction_sets() and loaded(asked)):
        usable = choices(asked, [*available(), PLAIN])
        raise ArgumentError(f"OARLOCK_KERNELS is {asked!r}, which cannot run here. {usable}")
    return asked


@contextmanager
def using(instruction_set: str) -> Iterator[None]:
    """What this thread traces meanwhile gets these kernels."""
    token = _chosen.set(instruction_set)
    try:
        yield
    finally:
        _chosen.reset(token)


@cache
def _target(kernel: str, instruction_set: str) -> str:
    name = f"oarlock_{kernel}_{instruction_set}"
    handler = getattr(loaded(instruction_set), f"oarlock_{kernel}")
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")  # type: ignore[no-untyped-call]
    return name


def call(
    kernel: str,
    results: Sequence[Sequence[int] | None],
    operands: Sequence[Any],
    settings: Sequence[float] = (),
    *,
    in_place: int = 0,
) -> list[Any]:
    """Run a kernel, whose float32 results have these shapes.

    None stands for an operand or a result that the kernel can do without. The first `in_place`
    results take the memory of the first operands.
    """
    types = [jax.ShapeDtypeStruct((0,) if it is None else it, np.float32) for it in results]  # type: ignore[no-untyped-call]
    given = [np.zeros(0, np.float32) if each is None else each for each in operands]
    attributes = {"settings": np.array(settings, np.float64)} if settings else {}
    target, aliases = _target(kernel, in_use()), {at: at for at in range(in_place)}
    found = jax.ffi.ffi_call(target, types, input_output_aliases=aliases)(*given, **attributes)
    return [None if shape is None else each for shape, each in zip(results, found, strict=True)]
