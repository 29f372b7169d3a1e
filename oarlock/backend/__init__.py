"""All that is particular to a device: which one is in use, its kernels, and jaxpr rewrites."""
