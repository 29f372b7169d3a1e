"""The modules of `paddle.proto`."""

from oarlock.proto import data_config_pb2 as DataConfig_pb2
from oarlock.proto import model_config_pb2 as ModelConfig_pb2
from oarlock.proto import parameter_config_pb2 as ParameterConfig_pb2
from oarlock.proto import trainer_config_pb2 as TrainerConfig_pb2

__all__ = ["DataConfig_pb2", "ModelConfig_pb2", "ParameterConfig_pb2", "TrainerConfig_pb2"]
