"""Running a new file in ONNX Runtime on made-up samples, and comparing it with `infer`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from oarlock.compat.onnx import tables
from oarlock.compat.onnx.assembly import Assembled, mask_of
from oarlock.compat.onnx.message import require
from oarlock.compat.onnx.tracing import SHORTEST, Sizes, fed_dtype
from oarlock.topology.kinds.data import Data

Infer = Callable[[list[dict[str, Any]]], Mapping[str, Any]]
"""Gives the outputs by name, for one batch of samples."""

_TOLERANCE, _FOR_HALVES = 2e-4, 5e-2
_FLOOR = 1e-5


def disagreement(
    content: bytes,
    made: Assembled,
    inputs: Mapping[str, Data],
    sizes: Sizes,
    infer: Infer,
) -> str | None:
    """How the file fails to give what `infer` does, if it does fail."""
    runtime = require("onnxruntime")
    options = runtime.SessionOptions()
    options.log_severity_level = 4
    # ONNX Runtime's errors have no base class of their own.
    try:
        session = runtime.InferenceSession(content, options, ["CPUExecutionProvider"])
    except Exception as error:
        return f"ONNX Runtime cannot load it: {error}"
    random, names = np.random.default_rng(0), [each.name for each in made.body.outputs]
    tolerance = _FOR_HALVES if made.has_halves else _TOLERANCE
    longest = SHORTEST + 5 if (sizes.most or np.inf) >= 2 * SHORTEST else min(7, sizes.most or 7)

    def difference(lengths: Sequence[int], spare: int) -> str | None:
        samples = [{n: _drawn(random, d, steps) for n, d in inputs.items()} for steps in lengths]
        fed: dict[str, Any] = {}
        for name, data in inputs.items():
            if tables.reads_cells(data):
                cells, as_fed = tables.made_up(random, data, len(samples))
                fed |= as_fed
                for sample, cell in zip(samples, cells, strict=True):
                    sample[name] = cell
            else:
                column = [each[name] for each in samples]
                fed[name], fed[mask_of(name)] = _padded(column, len(data.output.steps), spare, 1)
        # An accelerator would round the operands of its products.
        with jax.default_matmul_precision("highest"):
            wanted = infer(samples)
        fed = {each.name: fed[each.name].astype(each.dtype) for each in made.body.inputs}
        try:
            found = dict(zip(names, session.run(names, fed), strict=True))
        except Exception as error:
            return f"ONNX Runtime cannot run it: {error}"
        return next(_differences(found, wanted, tolerance), None)

    for lengths, spare in (([1], 0), ([2, longest, min(4, longest)], 2)):
        lengths *= sizes.parts
        # Rounding may tip one near tie the other way, but hardly that of two batches.
        if difference(lengths, spare) and (fault := difference(lengths, spare)):
            has_steps = any(data.output.steps for data in inputs.values())
            return f"on a batch of {len(lengths)}{f' with lengths {lengths}' * has_steps}, {fault}"
    return None


def _drawn(random: np.random.Generator, data: Data, steps: int) -> Any:
    """The field of one sample. An `array` of integers may hold ids, so it gets 0 and 1."""
    spec, dtype = data.output, fed_dtype(data)

    def rows(*counts: int) -> NDArray[Any]:
        if dtype.kind in "biu":
            return random.integers(spec.classes or 2, size=(*counts, *spec.shape)).astype(dtype)
        return random.standard_normal((*counts, *spec.shape)).astype(dtype)

    if len(spec.steps) == 2:
        return [rows(1 + (steps - at - 1) % 3) for at in range(steps)]
    return rows(steps) if spec.steps else rows()


def _padded(column: Any, depth: int, spare: int, fill: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Samples that are lists `depth` deep as one array and its mask, with `spare` more padding."""
    items, shape = list(column), [len(column)]
    places: list[tuple[int, ...]] = [(at,) for at in range(len(column))]
    for _ in range(depth):
        shape.append(max(map(len, items), default=0) + spare)
        places = [
            (*p, at) for p, each in zip(places, items, strict=True) for at in range(len(each))
        ]
        items = [item for each in items for item in each]
    rows = np.asarray(items)
    array, mask = np.full((*shape, *rows.shape[1:]), fill, rows.dtype), np.zeros(shape, bool)
    array[tuple(np.transpose(places))], mask[tuple(np.transpose(places))] = rows, True
    return array, mask


def _differences(
    found: Mapping[str, NDArray[Any]], wanted: Mapping[str, Any], tolerance: float
) -> Iterator[str]:
    for name, values in wanted.items():
        own = found[name]
        if isinstance(values, list):
            mask = found[mask_of(name)]
            values, steps = _padded(values, mask.ndim - 1, 0, 0)
            if not np.array_equal(np.argwhere(mask), np.argwhere(steps)):
                yield f"its output {name!r} has other lengths than infer gives"
            own, values = own[mask], values[steps]
        if own.shape != values.shape:
            yield f"its output {name!r} has shape {own.shape}, where infer gives {values.shape}"
        # Made-up samples may be outside a model's domain, and runtimes differ on what NaN does.
        is_finite = np.isfinite(values := values.astype(np.float64))
        own, values = own[is_finite], values[is_finite]
        allowed = _FLOOR + tolerance * abs(values).max(initial=0) * (own.dtype.kind == "f")
        if not (errors := abs(own - values) <= allowed).all():
            at = errors.argmin()
            yield f"its output {name!r} has {own[at]:.6g} where infer gives {values[at]:.6g}"
