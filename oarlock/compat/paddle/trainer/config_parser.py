"""`paddle.trainer.config_parser`: the parser, its logger, and the names that a config has."""

# ruff: noqa: F403

import logging

from oarlock.compat.paddle.parsing import Args, Config, parse_config
from oarlock.compat.paddle.trainer_config_helpers import *
from oarlock.compat.paddle.trainer_config_helpers.builder import reset_parser

begin_parse = reset_parser

# Paddle's programs report through it, and never configure logging themselves.
logger = logging.getLogger("paddle")
logger.setLevel(logging.INFO)
logger.addHandler(logging.StreamHandler())
logger.propagate = False


def parse_config_and_serialize(trainer_config: Config, config_arg_str: Args = "") -> bytes:
    """What `parse_config` gives, in binary."""
    return parse_config(trainer_config, config_arg_str).SerializePartialToString()
