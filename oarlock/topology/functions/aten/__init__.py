"""PyTorch's ATen operators in JAX, a family a file. Importing the package fills `registry`."""

from oarlock.topology.functions.aten import (  # noqa: F401
    activations,
    arithmetic,
    comparison,
    convolution,
    creation,
    embedding,
    indexing,
    linalg,
    losses,
    normalization,
    pooling,
    products,
    random,
    recurrent,
    reductions,
    refused,
    resampling,
    shapes,
    sorting,
    spectral,
)
