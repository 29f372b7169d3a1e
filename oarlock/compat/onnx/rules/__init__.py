"""The translations of JAX's primitives, a family in each module. Importing registers them."""

from oarlock.compat.onnx.rules import (  # noqa: F401
    bits,
    control,
    elementwise,
    indexing,
    products,
    reductions,
    shapes,
)
