"""The builders. Each takes layers and settings, and returns a new layer for the next to take."""

# ruff: noqa: F403

from typing import TYPE_CHECKING

from oarlock.topology.groups.attention import *
from oarlock.topology.groups.builders import *
from oarlock.topology.kinds.accuracy import *
from oarlock.topology.kinds.arithmetic import *
from oarlock.topology.kinds.array_products import *
from oarlock.topology.kinds.array_windows import *
from oarlock.topology.kinds.axes import *
from oarlock.topology.kinds.cells import *
from oarlock.topology.kinds.context import *
from oarlock.topology.kinds.conv_terms import *
from oarlock.topology.kinds.convolution import *
from oarlock.topology.kinds.costs.cross_entropy import *
from oarlock.topology.kinds.costs.hierarchical import *
from oarlock.topology.kinds.costs.margins import *
from oarlock.topology.kinds.costs.normalized import *
from oarlock.topology.kinds.costs.regression import *
from oarlock.topology.kinds.crf import *
from oarlock.topology.kinds.custom import *
from oarlock.topology.kinds.data import *
from oarlock.topology.kinds.dense import *
from oarlock.topology.kinds.elementwise import *
from oarlock.topology.kinds.ids import *
from oarlock.topology.kinds.mixed import *
from oarlock.topology.kinds.normalization import *
from oarlock.topology.kinds.pooling import *
from oarlock.topology.kinds.products import *
from oarlock.topology.kinds.projected_cells import *
from oarlock.topology.kinds.projections import *
from oarlock.topology.kinds.registered import *
from oarlock.topology.kinds.reshaping import *
from oarlock.topology.kinds.selection import *
from oarlock.topology.kinds.sequence_conv import *
from oarlock.topology.kinds.sequences import *
from oarlock.topology.kinds.step_cells import *
from oarlock.topology.kinds.streams import *
from oarlock.topology.kinds.transformer import *

if not TYPE_CHECKING:
    __all__ = sorted(name for name in dir() if not (name.isupper() or name.startswith("_")))
