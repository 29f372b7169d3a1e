"""Running a config for one part of what it describes."""

from oarlock.compat.paddle.parsing import Args, Config, parse_config
from oarlock.compat.paddle.trainer_config_helpers.builder import reset_parser
from oarlock.proto import ModelConfig, OptimizationConfig

__all__ = ["parse_network_config", "parse_optimizer_config", "parse_trainer_config", "reset_parser"]

parse_trainer_config = parse_config


def parse_network_config(network_conf: Config, config_arg_str: Args = "") -> ModelConfig:
    """The model of a config, which is a file or a function."""
    return parse_config(network_conf, config_arg_str).model_config


def parse_optimizer_config(optimizer_conf: Config, config_arg_str: Args = "") -> OptimizationConfig:
    """The update rule of a config, which is a file or a function that calls `settings`."""
    return parse_config(optimizer_conf, config_arg_str).opt_config
