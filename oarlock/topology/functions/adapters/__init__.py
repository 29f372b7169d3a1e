"""Models of Flax and Equinox as topologies, with a file for each library."""

from oarlock.topology.functions.adapters.equinox import from_equinox
from oarlock.topology.functions.adapters.linen import from_linen
from oarlock.topology.functions.adapters.nnx import from_nnx

__all__ = ["from_equinox", "from_linen", "from_nnx"]
