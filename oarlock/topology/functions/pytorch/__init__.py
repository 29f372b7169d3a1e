"""Running a PyTorch module with JAX. These modules import torch, so `from_torch` loads them on use.

A call on a `StandIn` is exported once as a graph of ATen operators, and the graph is interpreted.
"""
