"""Ready-made networks, under the names that a config has for them."""

# ruff: noqa: F403

from oarlock.compat.paddle.trainer_config_helpers.attention import *
from oarlock.compat.paddle.trainer_config_helpers.image_networks import *
from oarlock.compat.paddle.trainer_config_helpers.sequence_networks import *
