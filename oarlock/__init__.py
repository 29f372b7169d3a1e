"""oarlock: an event-driven trainer for JAX.

Names are imported on first use, so that `oarlock.readers` loads without JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from oarlock.base.debugging import debug
from oarlock.base.errors import (
    ArgumentError,
    CheckpointError,
    ConfigError,
    DataError,
    DivergenceError,
    FileAccessError,
    FileFormatError,
    MissingExtraError,
    OarlockError,
    OutOfMemoryError,
    StaleEventError,
)

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "CheckpointError",
    "ConfigError",
    "DataError",
    "DivergenceError",
    "FileAccessError",
    "FileFormatError",
    "MissingExtraError",
    "OarlockError",
    "OutOfMemoryError",
    "StaleEventError",
    "auto",
    "cli",
    "compat",
    "debug",
    "distributed",
    "infer",
    "memory_stats",
    "parameters",
    "proto",
    "readers",
    "topology",
    "trainer",
]

if TYPE_CHECKING:
    from oarlock import (
        auto,
        cli,
        compat,
        distributed,
        parameters,
        proto,
        readers,
        topology,
        trainer,
    )
    from oarlock.parameters.memory import memory_stats
    from oarlock.trainer.inference import infer
else:

    def __getattr__(name: str) -> object:
        if name == "infer":
            return import_module("oarlock.trainer.inference").infer
        if name == "memory_stats":
            return import_module("oarlock.parameters.memory").memory_stats
        if name in __all__:
            return import_module(f"oarlock.{name}")
        raise AttributeError(f"module 'oarlock' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
