"""Which type of device JAX computes on. Asking starts JAX's runtime, so no import does it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import jax

_exporting = ContextVar("exporting", default=False)


def platform() -> str:
    """The type of JAX's default device: "cpu", "gpu" or "tpu"."""
    return jax.default_backend()


def is_cpu() -> bool:
    """Whether JAX computes on the CPU, and not on an accelerator or for an export."""
    return platform() == "cpu" and not is_exporting()


def is_exporting() -> bool:
    """Whether a model is traced for another runtime, which is best served by plain forms.

    The batch size and the lengths are then JAX's symbolic dimensions, and nothing has a gradient.
    """
    return _exporting.get()


@contextmanager
def exporting() -> Iterator[None]:
    """What this thread traces meanwhile is for another runtime."""
    token = _exporting.set(True)
    try:
        yield
    finally:
        _exporting.reset(token)
