"""The layers of Caffe's forks: SSD, Faster R-CNN, ShuffleNet, SENet, DeepLab, YOLO and SegNet."""

import math
from typing import Any

from oarlock.compat.caffe.translators.neurons import affine
from oarlock.compat.caffe.translators.shapes import cut
from oarlock.compat.caffe.translators.site import Site, Tensor, translates
from oarlock.compat.caffe.translators.vision import first_image
from oarlock.proto.caffe_pb2 import FillerParameter
from oarlock.topology import layer


def _transposed(x: Tensor, order: list[int]) -> Tensor:
    if order == sorted(order):
        return x
    if order[0] == 0:
        return x.then(layer.transpose_axes(x.node, order))
    row = x.reshaped(1, *x.shape)
    node = layer.transpose_axes(row.node, [0, *(axis + 1 for axis in order)])
    return row.then(node).reshaped(*node.shape)


@translates("Permute")
def _permute(site: Site) -> Tensor:
    x, order = site.only_bottom(), list(site.message.permute_param.order)
    order += [axis for axis in range(len(x.shape)) if axis not in order]
    site.require(sorted(order) == [*range(len(x.shape))], "an order that names its axes once each")
    return _transposed(x, order)


@translates("ShuffleChannel")
def _shuffle_channel(site: Site) -> Tensor:
    x, groups = site.only_bottom(), site.positive("group", site.message.shuffle_channel_param.group)
    site.require(len(x.shape) > 1 and x.shape[1] % groups == 0, f"channels for {groups} groups")
    split = x.reshaped(x.shape[0], groups, x.shape[1] // groups, math.prod(x.shape[2:]))
    return _transposed(split, [0, 2, 1, 3]).reshaped(*x.shape)


@translates("Axpy")
def _axpy(site: Site) -> Tensor:
    site.expect(3)
    a, x, y = site.bottoms
    fits = x.shape == y.shape and len(x.shape) > 1 and a.shape[:2] == x.shape[:2]
    site.require(
        fits and a.size == math.prod(x.shape[:2]),
        "one factor for each channel of each row, and then two bottoms of one shape",
    )
    return x.then(layer.addto([layer.scale_axes(x.node, a.reshaped(*x.shape[:2]).node), y.node]))


@translates("Normalize")
def _normalize(site: Site) -> Tensor:
    x, given = site.only_bottom(), site.message.norm_param
    site.require(len(x.shape) >= 2, "two axes or more")
    planes = x.reshaped(*x.shape[:2], math.prod(x.shape[2:]))
    squares = layer.addto(planes.node, "square")
    if given.across_spatial:
        sums = layer.reduce_axes(squares)
    else:
        sums = layer.reduce_axes(layer.transpose_axes(squares, (0, 2, 1)), axis=2)
    factors = layer.pointwise(affine(sums, 1, given.eps), "power", -0.5)
    unit = layer.scale_axes(planes.node, factors, axis=2)
    node = layer.scale_axes(unit, num_axes=0 if given.channel_shared else 1)
    filler = given.scale_filler if given.HasField("scale_filler") else FillerParameter(value=1)
    site.learn(node, "w0", () if given.channel_shared else x.shape[1:2], filler)
    return planes.then(node).reshaped(*x.shape)


def _width_and_height(site: Site, given: Any, both: str, stem: str) -> tuple[float, float] | None:
    """A setting that is given for both axes, for each, or not at all."""
    names = [both] * 2 if given.HasField(both) else [f"{stem}_w", f"{stem}_h"]
    is_by_axis = given.HasField(f"{stem}_w") or given.HasField(f"{stem}_h")
    if not (is_by_axis or given.HasField(both)):
        return None
    width, height = (getattr(given, name) for name in names)
    if (is_by_axis and given.HasField(both)) or not min(width, height) > 0:
        raise site.error(f"needs either {both}, or {stem}_h and {stem}_w, and above 0.")
    return width, height


@translates("PriorBox")
def _prior_box(site: Site) -> Tensor:
    site.expect(2)
    site.require(all(len(each.shape) == 4 for each in site.bottoms), "two bottoms of four axes")
    (features, image), given = site.bottoms, site.message.prior_box_param
    smallest, largest = list(given.min_size), list(given.max_size)
    if not smallest or not all(each > 0 for each in (*smallest, *given.aspect_ratio)):
        raise site.error("needs a min_size, and each min_size and aspect_ratio above 0.")
    if largest and not (
        len(largest) == len(smallest) and all(map(float.__lt__, smallest, largest))
    ):
        raise site.error("needs a larger max_size for each min_size, or none at all.")
    if len(given.variance) not in (0, 1, 4):
        raise site.error(f"has {len(given.variance)} variances. Give one, or four.")
    ratios = [1.0]
    for ratio in given.aspect_ratio:
        if all(abs(ratio - each) >= 1e-6 for each in ratios):
            ratios += [ratio, 1 / ratio] if given.flip else [ratio]
    sizes = []
    for at, size in enumerate(smallest):
        sizes += [(size, size), *((math.sqrt(size * n),) * 2 for n in largest[at : at + 1])]
        sizes += [(size * math.sqrt(ratio), size / math.sqrt(ratio)) for ratio in ratios[1:]]
    width, height = _width_and_height(site, given, "img_size", "img") or image.shape[:1:-1]
    step = _width_and_height(site, given, "step", "step")
    node = layer.prior_boxes(
        features.node,
        [(across / width, down / height) for across, down in sizes],
        step=step and (step[0] / width, step[1] / height),
        offset=given.offset,
        variances=((list(given.variance) or [0.1]) * 4)[:4],
        clip=given.clip,
    )
    return Tensor(node, (1, *node.shape))


@translates("ROIPooling")
def _roi_pooling(site: Site) -> Tensor:
    site.expect(2)
    x, regions, given = first_image(site), site.bottoms[1], site.message.roi_pooling_param
    site.require(regions.size % 5 == 0 and regions.shape[:1] != (), "regions of five numbers each")
    shape = site.positive("pooled_h", given.pooled_h), site.positive("pooled_w", given.pooled_w)
    rows = regions.reshaped(regions.shape[0], regions.size // regions.shape[0])
    return rows.then(layer.roi_max_pool(x.node, rows.node, shape, scale=given.spatial_scale))


@translates("Interp")
def _interp(site: Site) -> Tensor:
    site.expect((1, 2))
    x, given = first_image(site), site.message.interp_param
    fits = max(given.pad_beg, given.pad_end) <= 0 < min(x.shape[2:]) + given.pad_beg + given.pad_end
    site.require(fits, "a pad_beg and a pad_end of at most 0, which leave some pixels")
    for axis in (2, 3):
        x = cut(x, axis, -given.pad_beg, x.shape[axis] + given.pad_end)
    factors = given.HasField("zoom_factor") + given.HasField("shrink_factor")
    if len(site.bottoms) == 2:
        shape = site.bottoms[1].shape[2:]
    elif factors == 1 or (factors and not (given.height and given.width)):
        zoom = site.positive("zoom_factor", given.zoom_factor)
        shrink = site.positive("shrink_factor", given.shrink_factor)
        shape = tuple((length - 1) // shrink * zoom + 1 for length in x.shape[2:])
    else:
        shape = site.positive("height", given.height), site.positive("width", given.width)
    return x.then(layer.interpolate(x.node, shape))


@translates("Upsample")
def _upsample(site: Site) -> Tensor:
    """YOLO's repeats the pixels. SegNet's has a second bottom, with the places of a Pooling."""
    site.expect((1, 2))
    x, given = first_image(site), site.message.upsample_param
    has_places = len(site.bottoms) == 2
    if given.upsample_h or given.upsample_w:
        shape = [site.positive(name, getattr(given, name)) for name in ("upsample_h", "upsample_w")]
    else:
        usual = 2 if has_places else 1
        across, down = _width_and_height(site, given, "scale", "scale") or (usual, usual)
        shape = [
            int(x.shape[2] * down) - given.pad_out_h,
            int(x.shape[3] * across) - given.pad_out_w,
        ]
    if has_places:
        site.require(site.bottoms[1].shape == x.shape, "values and places of one shape")
        return x.then(layer.unpool(x.node, site.bottoms[1].node, shape))
    return x.then(layer.interpolate(x.node, shape, "nearest"))
