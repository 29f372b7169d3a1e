"""The layers that work value by value and learn nothing."""

import math

import numpy as np

from oarlock.compat.caffe.translators.site import Site, Tensor, translates
from oarlock.proto.caffe_pb2 import TRAIN, EltwiseParameter
from oarlock.topology import Layer, layer

_ACTIVATIONS = {"Sigmoid": "sigmoid", "TanH": "tanh", "AbsVal": "abs", "BNLL": "softrelu"}


def affine(node: Layer, slope: float, intercept: float = 0.0) -> Layer:
    """`slope * x + intercept`, with no layer where that is `x`."""
    if (slope, intercept) == (1, 0):
        return node
    return layer.slope_intercept(node, slope=slope, intercept=intercept)


def _pointwise(site: Site, function: str, *arguments: float) -> Tensor:
    x = site.only_bottom()
    return x.then(layer.pointwise(x.node, function, *arguments))


@translates(*_ACTIVATIONS)
def _activation(site: Site) -> Tensor:
    x = site.only_bottom()
    return x.then(layer.addto(x.node, _ACTIVATIONS[site.message.type]))


@translates("ReLU")
def _relu(site: Site) -> Tensor:
    x, slope = site.only_bottom(), site.message.relu_param.negative_slope
    return _pointwise(site, "leaky_relu", slope) if slope else x.then(layer.addto(x.node, "relu"))


@translates("ELU")
def _elu(site: Site) -> Tensor:
    return _pointwise(site, "elu", site.message.elu_param.alpha)


@translates("Swish")
def _swish(site: Site) -> Tensor:
    return _pointwise(site, "swish", site.message.swish_param.beta)


@translates("Threshold")
def _threshold(site: Site) -> Tensor:
    return _pointwise(site, "threshold", site.message.threshold_param.threshold)


@translates("Clip")
def _clip(site: Site) -> Tensor:
    given = site.message.clip_param
    if not (site.message.HasField("clip_param") and given.min <= given.max):
        raise site.error("needs a clip_param whose min is at most its max.")
    return _pointwise(site, "clamp", given.min, given.max)


@translates("Power")
def _power(site: Site) -> Tensor:
    x, given = site.only_bottom(), site.message.power_param
    if given.power * given.scale == 0:
        with np.errstate(all="ignore"):
            return x.then(affine(x.node, 0, float(np.power(given.shift, given.power))))
    node = affine(x.node, given.scale, given.shift)
    return x.then(node if given.power == 1 else layer.pointwise(node, "power", given.power))


def _log_of_base(site: Site, base: float) -> float:
    if base != -1 and not (base > 0 and base != 1):
        raise site.error(f"has base {base:g}. It must be positive and not 1, or -1 for e.")
    return 1 if base == -1 else math.log(base)


@translates("Exp")
def _exp(site: Site) -> Tensor:
    x, given = site.only_bottom(), site.message.exp_param
    log = _log_of_base(site, given.base)
    return x.then(layer.addto(affine(x.node, log * given.scale, log * given.shift), "exponential"))


@translates("Log")
def _log(site: Site) -> Tensor:
    x, given = site.only_bottom(), site.message.log_param
    natural = layer.addto(affine(x.node, given.scale, given.shift), "log")
    return x.then(affine(natural, 1 / _log_of_base(site, given.base)))


@translates("Dropout")
def _dropout(site: Site) -> Tensor:
    x, rate = site.only_bottom(), site.message.dropout_param.dropout_ratio
    if not 0 <= rate < 1:
        raise site.error(f"has dropout_ratio {rate:g}, which must be at least 0 and below 1.")
    if not site.message.HasField("phase"):
        y = x.then(layer.dropout(x.node, rate))
    else:
        y = _pointwise(site, "dropout", rate) if site.message.phase == TRAIN else x
    return y if site.message.dropout_param.scale_train else y.then(affine(y.node, 1 - rate))


@translates("Eltwise")
def _eltwise(site: Site) -> Tensor:
    site.expect((2, math.inf))
    given, nodes = site.message.eltwise_param, [each.node for each in site.bottoms]
    site.require(len({each.shape for each in site.bottoms}) == 1, "bottoms of one shape")
    if given.coeff and (len(given.coeff) != len(nodes) or given.operation == EltwiseParameter.PROD):
        raise site.error("takes a coeff for each bottom or for none, and none for a product.")
    if given.operation == EltwiseParameter.SUM:
        terms = map(affine, nodes, given.coeff or [1] * len(nodes))
        return site.bottoms[0].then(layer.addto(list(terms)))
    function = "product" if given.operation == EltwiseParameter.PROD else "max"
    return site.bottoms[0].then(layer.combine(nodes, function))
