"""Refusing a model whose results depend on how far its sequences are padded.

No rule finds every way in which a module may read padding. So the model is run once on made-up
samples with no padding, and once on the same samples with it.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl

from oarlock.backend import compile_cache
from oarlock.base.errors import ConfigError, OarlockError
from oarlock.topology.data_type import INTEGER
from oarlock.topology.functions.function import PROBED_STEPS, Function, Padded
from oarlock.topology.functions.models import Inputs
from oarlock.topology.functions.topology import Topology, code_of

_ROWS = 4
_LARGEST_REDRAWN = 1 << 20
_RUN_ONCE = {"xla_backend_optimization_level": 0}

# Every uniform draw is 1/16, in any shape. So dropout keeps all, however the batch is padded.
_CONSTANT = define_prng_impl(
    key_shape=(1,),
    seed=lambda _: jnp.zeros(1, jnp.uint32),
    split=lambda _, shape: jnp.zeros((*shape, 1), jnp.uint32),
    random_bits=lambda _, bits, shape: jnp.full(shape, 1 << (bits - 4), f"uint{bits}"),
    fold_in=lambda key, _: key,
    name="constant",
)


def check_padding(topology: Topology, inputs: Inputs, limits: Mapping[str, int]) -> None:
    """Check each loss in training mode, and each prediction. `limits` are the fields' lengths."""
    random = np.random.default_rng(0)
    weights = {name: _visible(each, random) for name, each in topology.initial_values.items()}
    steps = min([PROBED_STEPS, *(n // 2 for n in limits.values() if n <= PROBED_STEPS)])
    for code in code_of(topology).values() if steps else ():
        assert code.pin is not None
        check = partial(_check, code.function, weights, code.pin.inputs, inputs)
        # Some of JAX's samplers take no generator but their own.
        with suppress(NotImplementedError):
            try:
                check(steps)
            except OarlockError:
                raise
            except Exception:
                # The module has fewer positions. A batch that needs more will show its error.
                check(steps // 2)


def _visible(weight: Any, random: np.random.Generator) -> Any:
    """A layer that starts at zero or near it would hide what comes before it."""
    if weight.ndim < 2 or not jnp.issubdtype(weight.dtype, jnp.floating):
        return weight
    usual = max(weight.shape) ** -0.5
    is_faint = weight.size <= _LARGEST_REDRAWN and weight.astype(np.float32).std() < usual / 4
    return random.normal(0, usual, weight.shape).astype(weight.dtype) if is_faint else weight


def _check(function: Function, weights: Any, shapes: Any, inputs: Inputs, steps: int) -> None:
    random = np.random.default_rng(0)
    batch = {name: _made_up(shapes[name], inputs[name], steps, random) for name in shapes}
    padded = {
        name: Padded(*(np.concatenate([part, np.zeros_like(part)], 1) for part in field))
        if isinstance(field, Padded)
        else field
        for name, field in batch.items()
    }

    def results(weights: Any, batch: Any) -> dict[str, Any]:
        key = jax.random.key(0, impl=_CONSTANT)
        result = function(function.is_cost, weights, batch, key, jnp.int32(1))
        state = {f"next {name!r}": each for name, each in result.state.items()}
        return {"cost" if function.is_cost else "result": result.output, **state}

    def computed(batch: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            lowered = jax.jit(results, compiler_options=_RUN_ONCE).lower(weights, batch)
            return jax.device_get(compile_cache.compiled(lowered)(weights, batch))

    plain, longer = computed(batch), computed(padded)
    floats = [each.dtype for each in weights.values() if jnp.issubdtype(each.dtype, jnp.floating)]
    finfo: Any = jnp.finfo
    rounding = max([float(finfo(each).eps) for each in floats], default=0.0)
    for what, expected in plain.items():
        if jnp.issubdtype(expected.dtype, jnp.floating):
            found = longer[what][tuple(map(slice, expected.shape))]
            _compare(function, what, expected.astype(float), found.astype(float), rounding)


def _made_up(like: Any, kind: Any, steps: int, random: np.random.Generator) -> Any:
    """An integer of no declared range may be a label, a mask or a length, so it is 0 or 1."""
    is_sequence = isinstance(like, Padded)
    array = like.values if is_sequence else like
    shape = (_ROWS, steps, *array.shape[2:]) if is_sequence else (_ROWS, *array.shape[1:])
    if jnp.issubdtype(array.dtype, jnp.inexact):
        values: Any = random.uniform(0.1, 0.9, shape)
    elif kind.type == INTEGER:
        values = random.integers(min(1, kind.dim - 1), kind.dim, shape)
    elif is_sequence:
        values = random.integers(0, 2, shape)
        values[:, [0, -1]] = 1
    else:
        values = np.ones(shape)
    values = values.astype(array.dtype)
    return Padded(values, np.ones(shape[:2], bool)) if is_sequence else values


def _compare(function: Function, what: str, expected: Any, found: Any, rounding: float) -> None:
    # Made-up samples may be ones that the model has no finite result for.
    is_finite = np.isfinite(expected)
    if found.shape != expected.shape or not is_finite.any():
        return
    known = np.where(is_finite, expected, 0)
    allowed = max(2e-5, 8 * rounding) * max(1, abs(known).max()) + 1e-3 * known.std(axis=0).max()
    gap = abs(np.where(is_finite, found, 0) - known).max()
    if not gap <= allowed:
        raise ConfigError(
            f"{function.subject} depends on padding: on a trial batch, its {what} changed by "
            f"{gap:.2g} when zeros were added after the sequences. Keep them out: give the module "
            "an attention mask, give padding the ids that it expects, as in jnp.where(mask, ids, "
            "pad_token_id) or jnp.where(mask, labels, -100), pack a recurrent layer's input with "
            "pack_padded_sequence, and mask every mean, pooling and batch norm over the steps. If "
            "padding is meant to count, pad the samples yourself, and declare a data_type.array "
            "of that fixed length."
        )
