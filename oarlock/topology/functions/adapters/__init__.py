"""Models of Flax, Equinox and PyTorch as topologies, with a file for each library."""

from oarlock.topology.functions.adapters.equinox import from_equinox
from oarlock.topology.functions.adapters.linen import from_linen
from oarlock.topology.functions.adapters.nnx import from_nnx
from oarlock.topology.functions.adapters.torch import from_torch, torch_operator

__all__ = ["from_equinox", "from_linen", "from_nnx", "from_torch", "torch_operator"]
