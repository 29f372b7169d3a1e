"""The layers that rearrange, cut, join and reduce blobs."""

import math
from collections.abc import Sequence
from itertools import pairwise

from oarlock.compat.caffe.translators.neurons import affine
from oarlock.compat.caffe.translators.site import Site, Tensor, translates
from oarlock.proto.caffe_pb2 import ReductionParameter
from oarlock.topology import layer


def cut(x: Tensor, axis: int, start: int, stop: int) -> Tensor:
    """A run of positions on an axis. On axis 0, it is the same share of any batch."""
    if (start, stop) == (0, x.shape[axis]):
        return x
    unit = 1 if axis else math.gcd(start, stop, x.shape[0])
    parts = None if axis else x.shape[0] // unit
    node = layer.slice_axis(x.node, start // unit, stop // unit, axis=axis, parts=parts)
    return Tensor(node, (*x.shape[:axis], stop - start, *x.shape[axis + 1 :]))


def joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    """One after another on an axis."""
    nodes, shape = [each.node for each in parts], parts[0].shape
    node = layer.concat(nodes) if axis == 1 else layer.concat_axis(nodes, axis=axis)
    return Tensor(
        node, (*shape[:axis], sum(each.shape[axis] for each in parts), *shape[axis + 1 :])
    )


def _axis_or_dim(site: Site, name: str) -> int:
    given = getattr(site.message, f"{name}_param")
    if given.HasField(f"{name}_dim") and given.HasField("axis"):
        raise site.error(f"has both axis and {name}_dim. Give one of them.")
    return site.axis(getattr(given, f"{name}_dim" if given.HasField(f"{name}_dim") else "axis"))


@translates("Split")
def _split(site: Site) -> list[Tensor]:
    site.expect(1, (1, math.inf))
    return [site.bottoms[0]] * len(site.message.top)


@translates("Silence")
def _silence(site: Site) -> list[Tensor]:
    site.expect((1, math.inf), 0)
    return []


@translates("Concat")
def _concat(site: Site) -> Tensor:
    site.expect((1, math.inf))
    axis = _axis_or_dim(site, "concat")
    others = {(len(x.shape), x.shape[:axis], x.shape[axis + 1 :]) for x in site.bottoms}
    site.require(len(others) == 1, f"bottoms that differ on axis {axis} alone")
    return joined(site.bottoms, axis)


@translates("Tile")
def _tile(site: Site) -> Tensor:
    x, given = site.only_bottom(), site.message.tile_param
    return joined([x] * site.positive("tiles", given.tiles), site.axis(given.axis))


@translates("BatchReindex")
def _batch_reindex(site: Site) -> Tensor:
    site.expect(2)
    x, numbers = site.bottoms
    site.require(x.shape and len(numbers.shape) == 1, "rows, and then one axis of their numbers")
    return numbers.then(layer.take_rows(x.node, numbers.node))


@translates("Slice")
def _slice(site: Site) -> list[Tensor]:
    site.expect(1, (1, math.inf))
    x, axis, count = site.bottoms[0], _axis_or_dim(site, "slice"), len(site.message.top)
    length = x.shape[axis]
    if points := list(site.message.slice_param.slice_point):
        rising = all(start < stop for start, stop in pairwise([0, *points, length]))
        if len(points) != count - 1 or not rising:
            raise site.error(
                f"has the slice_point {points} for {count} tops. It needs {count - 1}, which rise "
                f"from above 0 to below {length}."
            )
    else:
        site.require(length % count == 0, f"an axis {axis} that makes {count} equal parts")
        points = list(range(length // count, length, length // count))
    return [cut(x, axis, start, stop) for start, stop in pairwise([0, *points, length])]


@translates("Crop")
def _crop(site: Site) -> Tensor:
    site.expect(2)
    (x, like), given = site.bottoms, site.message.crop_param
    site.require(len(x.shape) == len(like.shape), "bottoms with the same number of axes")
    axes = range(site.axis(given.axis), len(x.shape))
    if len(given.offset) not in (0, 1, len(axes)):
        raise site.error(f"has {len(given.offset)} offsets. Give one, or one for {len(axes)} axes.")
    for axis, start in zip(axes, (list(given.offset) or [0]) * len(axes), strict=False):
        stop = start + like.shape[axis]
        site.require(stop <= x.shape[axis], f"room on axis {axis} for a crop from {start}")
        x = cut(x, axis, start, stop)
    return x


@translates("Flatten")
def _flatten(site: Site) -> Tensor:
    x, given = site.only_bottom(), site.message.flatten_param
    start, stop = site.axis(given.axis), site.axis(given.end_axis) + 1
    site.require(start <= stop, "an end_axis that is not before its axis")
    return x.reshaped(*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:])


@translates("Reshape")
def _reshape(site: Site) -> Tensor:
    x, given = site.only_bottom(), site.message.reshape_param
    count, dims = len(x.shape), list(given.shape.dim)
    start = given.axis if given.axis >= 0 else count + 1 + given.axis
    stop = count if given.num_axes == -1 else start + given.num_axes
    site.require(0 <= start <= stop <= count, f"{given.num_axes} axes from axis {given.axis}")
    site.require(0 not in dims[count - start :], f"an axis to copy for each 0 in {dims}")
    middle = [length or x.shape[start + at] for at, length in enumerate(dims)]
    shape = [*x.shape[:start], *middle, *x.shape[stop:]]
    if shape.count(-1) == 1:
        shape[shape.index(-1)] = x.size // -math.prod(shape)
    fits = min(shape, default=1) > 0 and math.prod(shape) == x.size
    site.require(fits, f"values that fill the shape {dims}, in which one length may be -1")
    return x.reshaped(*shape)


@translates("Softmax")
def _softmax(site: Site) -> Tensor:
    x = site.only_bottom()
    return x.then(layer.softmax_axis(x.node, axis=site.axis(site.message.softmax_param.axis)))


@translates("Reduction")
def _reduction(site: Site) -> Tensor:
    x, given = site.only_bottom(), site.message.reduction_param
    axis, operation = site.axis(given.axis), ReductionParameter.ReductionOp.Name(given.operation)
    activation = {"ASUM": "abs", "SUMSQ": "square"}.get(operation)
    node = layer.addto(x.node, activation) if activation else x.node
    node = layer.reduce_axes(node, "mean" if operation == "MEAN" else "sum", axis=axis)
    return Tensor(affine(node, given.coeff), x.shape[:axis])


@translates("ArgMax")
def _argmax(site: Site) -> Tensor:
    x, given = site.only_bottom(), site.message.argmax_param
    if given.HasField("axis"):
        axis, function = site.axis(given.axis), "values" if given.out_max_val else "indices"
        shape = (*x.shape[:axis], given.top_k, *x.shape[axis + 1 :])
        x = x if axis else x.reshaped(1, *x.shape)
        return x.then(layer.top_k(x.node, given.top_k, function, axis=axis or 1)).reshaped(*shape)
    rows = x.shape[site.axis(0)]
    flat = x.reshaped(rows, 1, x.size // rows)
    functions = ("indices", "values")[: 1 + given.out_max_val]
    found = [flat.then(layer.top_k(flat.node, given.top_k, each, axis=2)) for each in functions]
    both = joined(found, 1)
    return both.reshaped(*both.shape, *[1] * (len(x.shape) - 3))
