"""Lowering for CUDA and TPU, which needs neither."""

import re
from contextlib import contextmanager
from unittest import mock

import jax

from oarlock.backend import device

# JAX keeps the traces of inner functions, which must not pass from one platform to the other.
_traced_for = jax.make_user_context()
_OF_THE_CPU_OR_THE_HOST = re.compile(
    r"custom_call @\"?(oarlock|lapack|\w*callback)\w*|xla_cpu\w*|inlineable"
    r"|stablehlo\.(infeed|outfeed|send|recv)\b"
)


@contextmanager
def on_an_accelerator():
    """oarlock takes JAX's default device for a GPU."""
    with mock.patch.object(device, "platform", lambda: "gpu"), _traced_for("gpu"):
        yield


def strays_in(jitted, *arguments):
    """The CPU kernels and the calls to the host in a function that is lowered for both."""
    text = jax.export.export(jitted, platforms=["cuda", "tpu"])(*arguments).mlir_module()
    return sorted({found[0] for found in _OF_THE_CPU_OR_THE_HOST.finditer(text)})
