"""What a config gets from `from paddle.trainer_config_helpers import *`."""

# ruff: noqa: F403

from types import ModuleType as _Module

from oarlock.compat.paddle.trainer_config_helpers.attention import *
from oarlock.compat.paddle.trainer_config_helpers.attrs import *
from oarlock.compat.paddle.trainer_config_helpers.builder import LayerOutput as LayerOutput
from oarlock.compat.paddle.trainer_config_helpers.costs import *
from oarlock.compat.paddle.trainer_config_helpers.declarations import *
from oarlock.compat.paddle.trainer_config_helpers.dense import *
from oarlock.compat.paddle.trainer_config_helpers.evaluators import *
from oarlock.compat.paddle.trainer_config_helpers.groups import *
from oarlock.compat.paddle.trainer_config_helpers.image_networks import *
from oarlock.compat.paddle.trainer_config_helpers.images import *
from oarlock.compat.paddle.trainer_config_helpers.mixed import *
from oarlock.compat.paddle.trainer_config_helpers.optimizers import *
from oarlock.compat.paddle.trainer_config_helpers.sequence_networks import *
from oarlock.compat.paddle.trainer_config_helpers.sequences import *
from oarlock.compat.paddle.trainer_config_helpers.small import *

HELPERS = {
    name: value
    for name, value in dict(globals()).items()
    if not (name.startswith("_") or isinstance(value, _Module))
}
