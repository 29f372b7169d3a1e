"""Complex numbers and Fourier transforms."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from oarlock.topology.functions.aten.promotion import elementwise, promoted
from oarlock.topology.functions.aten.registry import operator

operator("_conj", "conj_physical", "_conj_physical")(jnp.conj)
operator("_neg_view")(jnp.negative)
operator("angle")(lambda self: elementwise(jnp.angle, self, floats=True).real)
operator("view_as_real")(lambda self: jnp.stack([self.real, self.imag], -1))
operator("view_as_complex")(lambda self: lax.complex(self[..., 0], self[..., 1]))


@operator("complex")
def complex_(real: Array, imag: Array) -> Array:
    return lax.complex(*jnp.broadcast_arrays(*promoted(real, imag)))


@operator("polar")
def polar(abs: Array, angle: Array) -> Array:
    abs, angle = promoted(abs, angle)
    return complex_(abs * jnp.cos(angle), abs * jnp.sin(angle))


def _transformed(
    transform: Callable[..., Array], x: Array, dims: Sequence[int], norm: str, **named: Any
) -> Array:
    """An axis at a time, since XLA takes no more than three."""
    for each in dims:
        x = transform(x, axis=each, norm=norm, **named)
    return x


# Torch's normalizations are: none, by the root of the length, and by the length.
_FORWARD = ("backward", "ortho", "forward")
_INVERSE = _FORWARD[::-1]


@operator("_fft_c2c")
def fft_c2c(self: Array, dim: Sequence[int], normalization: int, forward: bool) -> Array:
    transform, norms = (jnp.fft.fft, _FORWARD) if forward else (jnp.fft.ifft, _INVERSE)
    return _transformed(transform, self, dim, norms[normalization])


@operator("_fft_r2c")
def fft_r2c(self: Array, dim: Sequence[int], normalization: int, onesided: bool) -> Array:
    transform = jnp.fft.rfft if onesided else jnp.fft.fft
    last = _transformed(transform, self, dim[-1:], _FORWARD[normalization])
    return fft_c2c(last, dim[:-1], normalization, True)


@operator("_fft_c2r")
def fft_c2r(self: Array, dim: Sequence[int], normalization: int, last_dim_size: int) -> Array:
    others = fft_c2c(self, dim[:-1], normalization, False)
    return _transformed(jnp.fft.irfft, others, dim[-1:], _INVERSE[normalization], n=last_dim_size)
