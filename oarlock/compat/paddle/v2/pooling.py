"""The poolings: `Max` is a config's `MaxPooling`, and so on."""

from oarlock.compat.paddle.trainer_config_helpers.attrs import BasePoolingType
from oarlock.compat.paddle.v2.renaming import ending_in

globals().update(_named := ending_in("Pooling") | {"BasePool": BasePoolingType}, __all__=[*_named])
