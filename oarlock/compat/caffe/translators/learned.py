"""The layers with blobs of their own, but for convolution and recurrence."""

import math
from typing import Any

from oarlock.compat.caffe.translators.site import Site, Tensor, translates
from oarlock.proto.caffe_pb2 import TEST, FillerParameter
from oarlock.topology import layer
from oarlock.topology.kinds.base import BIAS
from oarlock.topology.kinds.sequence.streams import SUMS, summed_norm_layer


def _filler(given: Any, default: float) -> FillerParameter:
    found: FillerParameter = given.filler
    return found if given.HasField("filler") else FillerParameter(value=default)


@translates("InnerProduct")
def _inner_product(site: Site) -> Tensor:
    x, given = site.only_bottom(), site.message.inner_product_param
    axis, size = site.axis(given.axis), site.positive("num_output", given.num_output)
    rows = x if axis else x.reshaped(1, x.size)
    node = layer.inner_product(
        rows.node, size, axis=axis or 1, transposed=given.transpose, bias_attr=given.bias_term
    )
    width = math.prod(x.shape[axis:])
    site.learn(node, "w0", (width, size) if given.transpose else (size, width), given.weight_filler)
    if given.bias_term:
        site.learn(node, BIAS, (size,), given.bias_filler)
    return rows.then(node).reshaped(*x.shape[:axis], size)


@translates("Embed")
def _embed(site: Site) -> Tensor:
    x, given = site.only_bottom(), site.message.embed_param
    table = (
        site.positive("input_dim", given.input_dim),
        site.positive("num_output", given.num_output),
    )
    node = layer.embed_array(x.node, *table, bias_attr=given.bias_term)
    site.learn(node, "w0", table, given.weight_filler)
    if given.bias_term:
        site.learn(node, BIAS, table[1:], given.bias_filler)
    return Tensor(node, (x.shape[0] if x.shape else 1, *node.shape)).reshaped(*x.shape, table[1])


@translates("PReLU")
def _prelu(site: Site) -> Tensor:
    x, given = site.only_bottom(), site.message.prelu_param
    site.require(len(x.shape) >= 2, "two axes or more")
    shape = () if given.channel_shared else x.shape[1:2]
    node = layer.prelu(x.node, partial_sum=x.node.size // math.prod(shape))
    site.learn(node, "w0", shape, _filler(given, 0.25))
    return x.then(node)


@translates("BatchNorm")
def _batch_norm(site: Site) -> Tensor:
    x, message = site.only_bottom(), site.message
    given = message.batch_norm_param
    if any(spec.lr_mult for spec in message.param):
        raise site.error("has statistics that no solver may change. Give each param lr_mult: 0.")
    stored = message.phase == TEST if message.HasField("phase") else None
    node = summed_norm_layer(
        x.node,
        name=None,
        moving_average_fraction=given.moving_average_fraction,
        epsilon=given.eps,
        use_global_stats=given.use_global_stats if given.HasField("use_global_stats") else stored,
        as_caffe=True,
    )
    channels = math.prod(x.shape[1:2])
    for slot, size in zip(SUMS, (channels, channels, 1), strict=True):
        site.learn(node, slot, (size,), FillerParameter())
    return x.then(node)


@translates("Scale", "Bias")
def _scale_or_bias(site: Site) -> Tensor:
    site.expect((1, 2))
    x, scales, learned = site.bottoms[0], site.message.type == "Scale", len(site.bottoms) == 1
    given: Any = site.message.scale_param if scales else site.message.bias_param
    count = given.num_axes if learned else len(site.bottoms[1].shape)
    axis = site.axis(given.axis) if count else 1
    shape = x.shape[axis:] if count == -1 else x.shape[axis : axis + count]
    if learned:
        site.require(count in (-1, len(shape)), f"{count} axes from axis {axis} on")
    else:
        site.require(shape == site.bottoms[1].shape, f"bottoms that agree from axis {axis} on")

    biased = scales and given.bias_term
    # A blob that covers axis 0 fixes the size of a batch, which then is one row.
    whole = axis == 0 and (learned or biased)
    rows = x.reshaped(1, *x.shape) if whole else x
    operand = None
    if not learned:
        operand = (site.bottoms[1].reshaped(1, *shape) if axis or whole else site.bottoms[1]).node
    where = {"axis": axis or 1, "num_axes": len(shape)}
    settings: dict[str, Any] = {**where, "bias_attr": biased} if scales else where
    node = (layer.scale_axes if scales else layer.bias_axes)(rows.node, operand, **settings)
    if learned:
        site.learn(node, "w0", shape, _filler(given, float(scales)))
    if biased:
        site.learn(node, BIAS, shape, given.bias_filler)
    return rows.then(node).reshaped(*x.shape)
