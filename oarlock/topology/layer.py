"""The builders. Each takes layers and settings, and returns a new layer for the next to take."""

# ruff: noqa: F403

from typing import TYPE_CHECKING

from oarlock.topology.groups.attention import *
from oarlock.topology.groups.builders import *
from oarlock.topology.kinds.array.axes import *
from oarlock.topology.kinds.array.elementwise import *
from oarlock.topology.kinds.array.products import *
from oarlock.topology.kinds.array.rearranging import *
from oarlock.topology.kinds.array.regions import *
from oarlock.topology.kinds.array.windows import *
from oarlock.topology.kinds.costs.accuracy import *
from oarlock.topology.kinds.costs.cross_entropy import *
from oarlock.topology.kinds.costs.hierarchical import *
from oarlock.topology.kinds.costs.infogain import *
from oarlock.topology.kinds.costs.margins import *
from oarlock.topology.kinds.costs.normalized import *
from oarlock.topology.kinds.costs.regression import *
from oarlock.topology.kinds.custom import *
from oarlock.topology.kinds.data import *
from oarlock.topology.kinds.dense.arithmetic import *
from oarlock.topology.kinds.dense.ids import *
from oarlock.topology.kinds.dense.layers import *
from oarlock.topology.kinds.dense.preprocessing import *
from oarlock.topology.kinds.dense.products import *
from oarlock.topology.kinds.dense.selection import *
from oarlock.topology.kinds.image.convolution import *
from oarlock.topology.kinds.image.normalization import *
from oarlock.topology.kinds.image.pooling import *
from oarlock.topology.kinds.mixed.context import *
from oarlock.topology.kinds.mixed.conv_terms import *
from oarlock.topology.kinds.mixed.layers import *
from oarlock.topology.kinds.mixed.projections import *
from oarlock.topology.kinds.registered import *
from oarlock.topology.kinds.sequence.cells import *
from oarlock.topology.kinds.sequence.convolution import *
from oarlock.topology.kinds.sequence.crf import *
from oarlock.topology.kinds.sequence.pooling import *
from oarlock.topology.kinds.sequence.projected_cells import *
from oarlock.topology.kinds.sequence.reshaping import *
from oarlock.topology.kinds.sequence.step_cells import *
from oarlock.topology.kinds.sequence.streams import *
from oarlock.topology.kinds.sequence.transformer import *

if not TYPE_CHECKING:
    __all__ = sorted(name for name in dir() if not (name.isupper() or name.startswith("_")))
