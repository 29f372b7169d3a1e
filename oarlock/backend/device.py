"""Which type of device JAX computes on. Asking starts JAX's runtime, so no import does it."""

import jax


def platform() -> str:
    """The type of JAX's default device: "cpu", "gpu" or "tpu"."""
    return jax.default_backend()


def is_cpu() -> bool:
    """Whether JAX computes on the CPU, and not on an accelerator."""
    return platform() == "cpu"
