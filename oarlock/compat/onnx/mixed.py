"""Layers made of projections and operators, embeddings among them."""

import math
from typing import Any

import numpy as np

from oarlock.compat.onnx.builder import Refusal, Site, Tensor, translates
from oarlock.compat.onnx.images import convolved
from oarlock.topology.kinds.base import BIAS


@translates("mixed", "concat2")
def _of_terms(site: Site) -> Tensor:
    kind = site.kind
    terms = [
        *(Tensor(_projected(site, each), each.shape) for each in kind.projections),
        *(Tensor(_operated(site, each), each.shape) for each in kind.operators),
    ]
    if site.conf.type == "mixed":
        y = site.sum(site.shaped(each, site.shape) for each in terms)
    else:
        images = len(site.shape) > 1
        parts = [site.shaped(t, t.shape if images else (math.prod(t.shape),)) for t in terms]
        y = site.op("Concat", *parts, axis=1)
    if site.has(BIAS):
        bias = site.values(BIAS)
        y = site.op("Add", y, bias.repeat(kind.output.size // bias.size).reshape(site.shape))
    return site.result(y)


def _projected(site: Site, term: Any) -> str:
    at, conf = term.index, term.conf
    match conf.type:
        case "fc" | "trans_fc":
            transposed = int(conf.type == "trans_fc")
            return site.op("Gemm", site.rows(at), site.weight(term.slot), transB=transposed)
        case "conv" | "convt":
            return convolved(site, at, term.filters)
        case "table":
            return site.look_up(term.slot, site.input(at, ()))
        case "dot_mul" | "scaling":
            return site.op("Mul", site.rows(at), site.weight(term.slot))
        case "identity":
            return site.rows(at)
        case "identity_offset":
            offset, width, (size,) = conf.offset, conf.input_size, term.shape
            if width > size:
                return site.op("Slice", site.rows(at), [offset], [offset + size], [1])
            return site.op("Pad", site.rows(at), [0, offset, 0, size - offset - width])
        case "slice":
            columns = np.concatenate([np.arange(*each) for each in term.ranges])
            return site.op("Gather", site.rows(at), columns, axis=1)
    raise Refusal(f"has {term.title}")


def _operated(site: Site, term: Any) -> str:
    if term.conf.type != "dot_mul":
        raise Refusal(f"has {term.title}")
    a, b = map(site.rows, term.indices)
    return site.op("Mul", site.op("Mul", a, term.conf.dotmul_scale), b)
