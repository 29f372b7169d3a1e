"""The wrappers in which Paddle's API hands out messages. Wherever one is wanted, the message will
do as well.
"""

import copy
from typing import Any, ClassVar, Generic, Self, TypeVar

from google.protobuf.message import DecodeError, Message

from oarlock import proto
from oarlock.base.checks import describe
from oarlock.base.errors import ArgumentError
from oarlock.base.files import PathLike
from oarlock.compat.paddle.parsing import parse_config

M = TypeVar("M", bound=Message)


class _Wrapper(Generic[M]):
    _kind: ClassVar[type[Message]]

    def __init__(self, message: "M | Self") -> None:
        self._message = copy.deepcopy(self._unwrapped(message))

    @classmethod
    def _unwrapped(cls, given: Any) -> M:
        message: M = given._message if isinstance(given, cls) else given
        if not isinstance(message, cls._kind):
            found = type(given).__name__ if isinstance(given, Message | _Wrapper) else None
            raise ArgumentError(
                f"This needs a {cls.__name__}, got {found or describe(given)}. parse_config gives "
                "a TrainerConfig, which has a model_config and an opt_config."
            )
        return message

    @classmethod
    def createFromProto(cls, message: M) -> Self:
        """Wrap a copy of a message."""
        return cls(message)

    @classmethod
    def createFromProtoString(cls, content: bytes) -> Self:
        """From a message in binary."""
        message: Any = cls._kind()
        try:
            message.ParseFromString(content)
        except (DecodeError, TypeError):
            raise ArgumentError(f"{describe(content)} is no {cls.__name__} in binary.") from None
        return cls(message)

    def toProto(self) -> M:
        """A copy of the message."""
        return copy.deepcopy(self._message)

    def toProtoString(self) -> bytes:
        """The message in binary."""
        return self._message.SerializePartialToString()


class ModelConfig(_Wrapper[proto.ModelConfig]):
    """A model."""

    _kind = proto.ModelConfig


class ParameterConfig(_Wrapper[proto.ParameterConfig]):
    """A parameter's name, shape and attributes."""

    _kind = proto.ParameterConfig


class OptimizationConfig(_Wrapper[proto.OptimizationConfig]):
    """An update rule with its schedule."""

    _kind = proto.OptimizationConfig


class TrainerConfig(_Wrapper[proto.TrainerConfig]):
    """A model with its training settings."""

    _kind = proto.TrainerConfig

    @classmethod
    def createFromTrainerConfigFile(cls, path: PathLike) -> Self:
        """Run a Python config, as `parse_config` does."""
        return cls(parse_config(path))

    def getModelConfig(self) -> ModelConfig:
        """The model."""
        return ModelConfig(self._message.model_config)

    def getOptimizationConfig(self) -> OptimizationConfig:
        """The update rule."""
        return OptimizationConfig(self._message.opt_config)
