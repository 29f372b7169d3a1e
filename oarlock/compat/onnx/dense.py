"""Layers of whole samples: fc, sums, concatenations and small formulas."""

import numpy as np

from oarlock.compat.onnx.builder import Refusal, Site, Tensor, translates
from oarlock.topology.kinds.base import BIAS


@translates("fc")
def _fc(site: Site) -> Tensor:
    y = [site.weight(BIAS, site.shape)] if site.has(BIAS) else []
    for at in range(len(site.inputs)):
        y = [site.op("Gemm", site.rows(at), site.weight(f"w{at}"), *y)]
    return site.result(*y)


@translates("addto")
def _addto(site: Site) -> Tensor:
    return site.result(site.biased(site.sum(map(site.input, range(len(site.inputs)))), site.shape))


@translates("concat")
def _concat(site: Site) -> Tensor:
    images = len(site.shape) > 1
    parts = [each.name if images else site.rows(at) for at, each in enumerate(site.inputs)]
    return site.result(site.op("Concat", *parts, axis=1))


@translates("layer_norm")
def _layer_norm(site: Site) -> Tensor:
    weights = [site.weight(slot, site.shape) for slot in ("w0", BIAS) if site.has(slot)]
    epsilon = site.conf.epsilon
    return site.result(
        site.op("LayerNormalization", site.input(), *weights, axis=1, epsilon=epsilon)
    )


@translates("maxid")
def _max_id(site: Site) -> Tensor:
    if site.shape:
        raise Refusal("has a beam_size")
    return site.result(site.op("ArgMax", site.rows(), axis=1, keepdims=0))


@translates("slope_intercept")
def _slope_intercept(site: Site) -> Tensor:
    scaled = site.op("Mul", site.input(), site.conf.slope)
    return site.result(site.op("Add", scaled, site.conf.intercept))


@translates("scale_shift")
def _scale_shift(site: Site) -> Tensor:
    return site.result(site.biased(site.op("Mul", site.input(), site.weight("w0", ())), ()))


@translates("clip")
def _clip(site: Site) -> Tensor:
    return site.result(site.op("Clip", site.input(), site.kind.low, site.kind.high))


@translates("prelu")
def _prelu(site: Site) -> Tensor:
    run, shape = site.conf.partial_sum, site.shape
    if run * shape[0] == site.kind.output.size:
        slopes = site.weight("w0", (shape[0], *[1] * len(shape[1:])))
        return site.result(site.op("PRelu", site.input(), slopes))
    return site.result(site.op("PRelu", site.input(), site.values("w0").repeat(run).reshape(shape)))


def _flat(site: Site, name: str) -> Tensor:
    return Tensor(name, (site.kind.output.size,))


@translates("scaling", "power")
def _by_one_value(site: Site) -> Tensor:
    type = "Mul" if site.conf.type == "scaling" else "Pow"
    return _flat(site, site.op(type, site.rows(1), site.rows(0)))


@translates("interpolation")
def _interpolation(site: Site) -> Tensor:
    w, a, b = map(site.rows, range(3))
    return _flat(site, site.sum([site.op("Mul", w, a), site.op("Mul", site.op("Sub", 1.0, w), b)]))


def _is_zero(site: Site, rows: str) -> str:
    return site.op("Equal", site.op("ReduceL1", rows, axes=[1]), 0.0)


def _divided(site: Site, rows: str, norms: str, is_zero: str) -> str:
    return site.op("Div", rows, site.op("Where", is_zero, 1.0, norms))


@translates("sum_to_one_norm")
def _sum_to_one(site: Site) -> Tensor:
    x = site.rows()
    is_zero = _is_zero(site, x)
    return _flat(site, _divided(site, x, site.op("ReduceSum", x, [1]), is_zero))


@translates("row_l2_norm")
def _unit_length(site: Site) -> Tensor:
    x = site.rows()
    is_zero = _is_zero(site, x)
    # Without this, the squares of large or tiny values would leave the range of float32.
    x = _divided(site, x, site.op("ReduceMax", site.op("Abs", x), axes=[1]), is_zero)
    return _flat(site, _divided(site, x, site.op("ReduceL2", x, axes=[1]), is_zero))


@translates("featmap_expand")
def _repeat(site: Site) -> Tensor:
    repeat = np.repeat if site.conf.user_arg == "as_col_vec" else np.tile
    columns = repeat(np.arange(site.kind.inputs[0].size), site.conf.num_filters)
    return site.result(site.biased(site.op("Gather", site.rows(), columns, axis=1), site.shape))
