"""The protobuf messages that describe a model."""

from oarlock.proto.model_config_pb2 import (
    EvaluatorConfig,
    LayerConfig,
    LayerInputConfig,
    ModelConfig,
)
from oarlock.proto.parameter_config_pb2 import ParameterConfig
from oarlock.proto.trainer_config_pb2 import OptimizationConfig, TrainerConfig

__all__ = [
    "EvaluatorConfig",
    "LayerConfig",
    "LayerInputConfig",
    "ModelConfig",
    "OptimizationConfig",
    "ParameterConfig",
    "TrainerConfig",
]
