"""Batch normalization, layer normalization and RMS normalization."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from oarlock.backend.native.library import call
from oarlock.backend.native.primitive import Arrays, Kernel


def _affine(x: Any, scale: Any, bias: Any) -> Any:
    x = x if scale is None else x * jax.lax.broadcast_to_rank(scale, x.ndim)
    return x if bias is None else x + jax.lax.broadcast_to_rank(bias, x.ndim)


def _rows(x: Any) -> Any:
    return None if x is None else x.reshape(-1, x.shape[-1])


@dataclass(frozen=True)
class BatchNorm(Kernel):
    """Each channel of the last axis normalized, scaled and shifted, plus a shortcut, under a ReLU.

    The results are that, the channels' means and their variances.
    """

    epsilon: float
    relu: bool = False

    @property
    def keeps(self) -> tuple[int, ...]:
        return 0, 1, 2

    def plain(self, x: Any, scale: Any, bias: Any, shortcut: Any) -> Arrays:
        mean, variance = _rows(x).mean(0), _rows(x).var(0)
        y = _affine(_affine(x, None, -mean), jax.lax.rsqrt(variance + self.epsilon), None)
        y = _affine(y, scale, bias)
        y = y if shortcut is None else y + shortcut
        return [jax.nn.relu(y) if self.relu else y, mean, variance]

    def forward(self, x: Any, scale: Any, bias: Any, shortcut: Any) -> Arrays:
        shapes = [_rows(x).shape, x.shape[-1:], x.shape[-1:]]
        operands = [_rows(x), scale, bias, _rows(shortcut)]
        y, mean, variance = call("batch_norm", shapes, operands, (self.epsilon, self.relu))
        return [y.reshape(x.shape), mean, variance]

    def backward(self, operands: Arrays, kept: Arrays, d: Arrays, wanted: Sequence[bool]) -> Arrays:
        (x, scale, bias, shortcut), (y, mean, variance), (d_y,) = operands, kept, d
        rows, is_masked = _rows(x), self.relu and shortcut is not None
        d_x, d_scale, d_bias, d_shortcut = call(
            "batch_norm_gradient",
            [rows.shape, mean.shape, mean.shape, rows.shape if is_masked else None],
            [rows, scale, bias, mean, variance, _rows(y) if is_masked else None, _rows(d_y)],
            (self.epsilon, self.relu),
        )
        d_shortcut = d_shortcut.reshape(x.shape) if is_masked else d_y
        return [d_x.reshape(x.shape), d_scale, d_bias, d_shortcut]


@dataclass(frozen=True)
class LayerNorm(Kernel):
    """The last axis normalized, scaled and shifted. Unless `centred`, it is RMS normalization."""

    epsilon: float
    centred: bool = True

    def plain(self, x: Any, scale: Any, bias: Any) -> Arrays:
        x = x - x.mean(-1, keepdims=True) if self.centred else x
        y = x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.epsilon)
        return [_affine(y, scale, bias)]

    def forward(self, x: Any, scale: Any, bias: Any) -> Arrays:
        settings = self.epsilon, self.centred
        (y,) = call("layer_norm", [_rows(x).shape], [_rows(x), scale, bias], settings)
        return [y.reshape(x.shape)]

    def takes_addend(self, *, backward: bool) -> bool:
        return backward

    def backward(
        self, operands: Arrays, kept: Arrays, d: Arrays, wanted: Sequence[bool], addend: Any = None
    ) -> Arrays:
        (x, scale, _), (d_y,), settings = operands, d, (self.epsilon, self.centred)
        shapes = [_rows(x).shape, (2, x.shape[-1])]
        given = [_rows(x), scale, _rows(d_y), _rows(addend)]
        d_x, both = call("layer_norm_gradient", shapes, given, settings)
        return [d_x.reshape(x.shape), both[0], both[1]]
