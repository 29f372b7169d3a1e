"""What a config gets from `from paddle.trainer_config_helpers import *`."""

# ruff: noqa: F403

import sys as _sys
from types import ModuleType as _Module

from oarlock.compat.paddle.trainer_config_helpers import layer_math as layer_math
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
from oarlock.compat.paddle.trainer_config_helpers.unrun import *
from oarlock.compat.paddle.trainer_config_helpers.unrun import REFUSED as _REFUSED

globals().update(_REFUSED)
xrange, unicode, basestring = range, str, str

HELPERS = {
    name: value
    for name, value in dict(globals()).items()
    if not name.startswith("_") and (value is layer_math or not isinstance(value, _Module))
}
# Unknown to the type checker, which would take a computed list for an empty one.
globals()["__all__"] = list(HELPERS)

# Paddle's other modules of these names.
activations = data_sources = layers = networks = poolings = _sys.modules[__name__]
