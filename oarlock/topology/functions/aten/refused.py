"""The operators that have no place in a compiled forward pass."""

from oarlock.topology.functions.aten.registry import refuse

refuse(
    "the shape of its result depends on the data, and JAX compiles for fixed shapes",
    "nonzero",
    "masked_select",
    "bincount",
    "_unique2",
    "unique_dim",
    "unique_consecutive",
)
refuse(
    "it reads a tensor's value into Python, as item() does, which compiled code cannot",
    "_local_scalar_dense",
    "equal",
    "allclose",
)
refuse(
    "it belongs to torch's backward pass, and JAX differentiates the forward pass itself",
    "_adaptive_avg_pool2d_backward",
    "avg_pool2d_backward",
    "convolution_backward",
    "embedding_dense_backward",
    "max_pool2d_with_indices_backward",
    "native_group_norm_backward",
    "native_layer_norm_backward",
)
refuse(
    "it asks how a tensor lies in memory, which JAX leaves to the compiler",
    "sym_is_contiguous",
    "sym_storage_offset",
    "sym_stride.int",
)
refuse(
    "it changes its arguments in place, and a graph holds its functional form instead",
    "_native_batch_norm_legit",
)
