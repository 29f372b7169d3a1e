"""Initial values that a ModelConfig does not hold."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from oarlock.proto.model_config_pb2 import ModelConfig

FROM_CODE = 1000
"""The `initial_strategy` of a parameter that starts from an array given in Python."""


@runtime_checkable
class WithInitialValues(Protocol):
    """A config, and those arrays by name."""

    @property
    def config(self) -> ModelConfig: ...

    @property
    def initial_values(self) -> Mapping[str, Any]: ...

    def _ties(self) -> Mapping[str, Sequence[str]]: ...
