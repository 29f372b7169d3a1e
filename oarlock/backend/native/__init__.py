"""The C++ kernels for the CPU: building them, loading them, and calling them from JAX."""
