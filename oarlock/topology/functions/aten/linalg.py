"""Inverses, determinants and linear systems. Where torch would raise, the result is not finite."""

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import expm

from oarlock.topology.functions.aten.registry import operator

operator("linalg_matrix_exp")(expm)
# The results that are None are the factors that torch keeps for its backward pass.
operator("_linalg_det")(lambda A: (jnp.linalg.det(A), None, None))
operator("_linalg_slogdet")(lambda A: (*jnp.linalg.slogdet(A), None, None))


def _failed(result: Array) -> Array:
    return (~jnp.isfinite(result).all((-2, -1))).astype(jnp.int32)


def _same_batch(a: Array, b: Array) -> list[Array]:
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return [jnp.broadcast_to(each, (*batch, *each.shape[-2:])) for each in (a, b)]


@operator("linalg_inv_ex")
def inverse(A: Array, *, check_errors: bool = False) -> tuple[Array, Array]:
    result = jnp.linalg.inv(A)
    return result, _failed(result)


@operator("linalg_cholesky_ex")
def cholesky(
    self: Array, *, upper: bool = False, check_errors: bool = False
) -> tuple[Array, Array]:
    result = jnp.linalg.cholesky(self, upper=upper)
    return result, _failed(result)


@operator("_linalg_solve_ex")
def solve(
    A: Array, B: Array, *, left: bool = True, check_errors: bool = False
) -> tuple[Array, None, None, Array]:
    is_vector = B.ndim == 1 or B.shape == A.shape[:-1]
    a, b = _same_batch(A, B[..., None] if is_vector else B)
    x = jnp.linalg.solve(a, b) if left else jnp.linalg.solve(a.mT, b.mT).mT
    return x[..., 0] if is_vector else x, None, None, _failed(jnp.linalg.inv(A))


@operator("linalg_solve_triangular")
def solve_triangular(
    self: Array, B: Array, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Array:
    a, b = _same_batch(self, B)
    return lax.linalg.triangular_solve(
        a, b, left_side=left, lower=not upper, unit_diagonal=unitriangular
    )
