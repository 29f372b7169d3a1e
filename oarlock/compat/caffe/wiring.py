"""Which layers a net has in one state, and how their blobs join them."""

from collections import Counter
from collections.abc import Iterator, Sequence

from oarlock.base.errors import choices
from oarlock.compat.caffe.definitions import Definition
from oarlock.compat.caffe.translators.losses import loss_weights
from oarlock.proto.caffe_pb2 import LayerParameter, NetState, NetStateRule

_NEVER_IN_PLACE = ("AbsVal", "Flatten", "Reshape", "Split")

Flow = tuple[tuple[bool, ...] | None, ...]

Top = tuple[int, int]
"""The number of a layer, and that of one of its tops."""


def built_layers(net: Definition) -> list[LayerParameter]:
    """The layers that the net's state keeps, and a Split after each top with several readers."""
    layers = [layer for layer in net.message.layer if _is_kept(net, layer)]
    if not layers:
        raise net.error("has no layers in this phase, stage and level.")
    for layer in layers:
        _check_counts(net, layer)
    return list(_with_splits(net, layers))


def output_names(layers: Sequence[LayerParameter]) -> list[str]:
    """The blobs whose last value no layer reads, in byte order."""
    unread: set[str] = set()
    for layer in layers:
        unread = unread.difference(layer.bottom).union(layer.top)
    return sorted(unread, key=str.encode)


def gradient_flow(
    net: Definition, layers: Sequence[LayerParameter], learns: Sequence[bool]
) -> Flow:
    """For each layer, which bottoms get a gradient. None if the backward pass leaves it out.

    As in Caffe, a layer takes part if it lies between a blob that learns and a loss. In a net with
    no loss, the outputs stand in for one.
    """
    if net.message.force_backward:
        return tuple((True,) * len(layer.bottom) for layer in layers)
    flow: list[tuple[bool, ...] | None] = []
    after_weights: set[str] = set()
    for layer, has_weights in zip(layers, learns, strict=True):
        wanted = [name in after_weights for name in layer.bottom]
        if takes_part := has_weights or any(wanted):
            after_weights.update(layer.top)
        flow.append(tuple(layer.propagate_down or wanted) if takes_part else None)

    weighted = [any(loss_weights(layer)) for layer in layers]
    before_loss = set(() if any(weighted) else output_names(layers))
    cut_off: set[str] = set()
    for at, layer in reversed(list(enumerate(layers))):
        counts = weighted[at] or not before_loss.isdisjoint(layer.top)
        if not counts or (layer.top and cut_off.issuperset(layer.top)):
            flow[at] = None
        before_loss.update(layer.bottom if counts else ())
        passes = flow[at] or [False] * len(layer.bottom)
        cut_off.update(name for name, each in zip(layer.bottom, passes, strict=True) if not each)
    return tuple(flow)


def _is_kept(net: Definition, layer: LayerParameter) -> bool:
    if layer.include and layer.exclude:
        raise net.layer_error(layer, "has both include and exclude rules. Use one kind.")
    holds = any(_holds(rule, net.message.state) for rule in (*layer.include, *layer.exclude))
    return holds if layer.include else not holds


def _holds(rule: NetStateRule, state: NetState) -> bool:
    return (
        (not rule.HasField("phase") or rule.phase == state.phase)
        and (not rule.HasField("min_level") or rule.min_level <= state.level)
        and (not rule.HasField("max_level") or state.level <= rule.max_level)
        and set(rule.stage) <= set(state.stage)
        and set(rule.not_stage).isdisjoint(state.stage)
    )


def _check_counts(net: Definition, layer: LayerParameter) -> None:
    tops = len(layer.top) or layer.type.endswith("Loss")
    counts = {"loss_weight": ("top", tops), "propagate_down": ("bottom", len(layer.bottom))}
    for field, (each, count) in counts.items():
        if (given := len(getattr(layer, field))) not in (0, count):
            raise net.layer_error(
                layer, f"has {given} {field} for {count:d} {each}(s). Give none, or one for each."
            )


def _sources(net: Definition, layers: Sequence[LayerParameter]) -> list[list[Top]]:
    """For each layer, where its bottoms come from."""
    latest: dict[str, Top] = {}
    sources = []
    for number, layer in enumerate(layers):
        for name in layer.bottom:
            if name not in latest:
                raise net.layer_error(
                    layer,
                    f"reads the blob {name!r}, which no earlier layer makes in this phase, stage "
                    f"and level. {choices(name, latest)}",
                )
        sources.append([latest[name] for name in layer.bottom])
        for at, name in enumerate(layer.top):
            in_place = name in layer.bottom[at : at + 1]
            if name in latest and not (in_place and latest[name][0] < number):
                raise net.layer_error(
                    layer,
                    f"makes the blob {name!r}, which layer {layers[latest[name][0]].name!r} has "
                    "made already. Rename one of the tops.",
                )
            if in_place and layer.type in _NEVER_IN_PLACE:
                raise net.layer_error(layer, "cannot run in place. Give its top another name.")
            latest[name] = number, at
    return sources


def _with_splits(net: Definition, layers: Sequence[LayerParameter]) -> Iterator[LayerParameter]:
    sources = _sources(net, layers)
    readers = Counter(top for tops in sources for top in tops)
    branches: dict[Top, Iterator[str]] = {}
    for number, original in enumerate(layers):
        layer = LayerParameter()
        layer.CopyFrom(original)
        for at, source in enumerate(sources[number]):
            if source in branches:
                if layer.bottom[at] in layer.top[at : at + 1]:
                    raise net.layer_error(
                        layer,
                        f"runs in place on {layer.bottom[at]!r}, which another layer or a "
                        "loss_weight also uses. Give its top another name.",
                    )
                layer.bottom[at] = next(branches[source])
        splits = []
        for at, blob in enumerate(layer.top):
            weight = layer.loss_weight[at] if layer.loss_weight else 0
            if (count := readers[number, at] + bool(weight)) > 1:
                name = f"{blob}_{layer.name}_{at}_split"
                tops = [f"{name}_{branch}" for branch in range(count)]
                splits.append(LayerParameter(name=name, type="Split", bottom=[blob], top=tops))
                branches[number, at] = iter(tops[bool(weight) :])
                if weight:
                    splits[-1].loss_weight.extend([weight, *[0] * (count - 1)])
                    layer.loss_weight[at] = 0
        yield layer
        yield from splits
