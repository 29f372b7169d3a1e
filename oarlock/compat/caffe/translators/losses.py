"""The loss layers, and Accuracy."""

import math
from pathlib import Path
from typing import Any

from oarlock.compat.caffe.translators.site import Site, Tensor, translates
from oarlock.proto.blobs import blob_to_array
from oarlock.proto.caffe_pb2 import BlobProto, HingeLossParameter, LayerParameter, LossParameter
from oarlock.proto.io import read_message
from oarlock.topology import Layer, layer


def is_loss(message: LayerParameter) -> bool:
    """Whether its translation is a cost, with the layer's loss_weight as its `coeff`."""
    return message.type.endswith("Loss")


def loss_weights(message: LayerParameter) -> list[float]:
    """The weight of each top. A loss has a top even if it names none."""
    first = [1.0] if is_loss(message) else []
    return list(message.loss_weight) or [*first, *[0.0] * (len(message.top) - len(first))]


def _figure(by_sample: Layer) -> Tensor:
    return Tensor(layer.reduce_axes(by_sample, "mean", axis=0), (), by_sample)


def _coeff(site: Site, bottoms: int = 2) -> float:
    """Check what all losses need, and give this one's weight."""
    site.expect(bottoms, (0, 1))
    counts = {each.shape[:1] for each in site.bottoms}
    site.require(len(counts) == 1 and () not in counts, "bottoms of one length on axis 0")
    return loss_weights(site.message)[0]


def _ignored(given: Any) -> int | None:
    return given.ignore_label if given.HasField("ignore_label") else None


def _loss_settings(site: Site, default: str) -> dict[str, Any]:
    given, normalization = site.message.loss_param, default
    if given.HasField("normalization"):
        normalization = LossParameter.NormalizationMode.Name(given.normalization).lower()
    elif given.HasField("normalize"):
        normalization = "valid" if given.normalize else "batch_size"
    return {"normalization": normalization, "ignore_label": _ignored(given)}


def _scores_and_labels(site: Site, given_axis: int) -> tuple[Layer, Layer, int]:
    (scores, labels), axis = site.bottoms[:2], site.axis(given_axis)
    positions = scores.size // scores.shape[axis]
    site.require(labels.size == positions, f"{positions} labels for its classes on axis {axis}")
    scores = scores if axis else scores.reshaped(1, *scores.shape)
    if labels.shape[:1] != scores.shape[:1]:
        labels = labels.reshaped(scores.shape[0], positions // scores.shape[0])
    return scores.node, labels.node, axis or 1


def _pair(site: Site) -> tuple[Layer, Layer]:
    a, b = site.bottoms[:2]
    site.require(a.size == b.size, "two bottoms of one size")
    return a.node, b.node


@translates("SoftmaxWithLoss")
def _softmax_loss(site: Site) -> Tensor:
    settings = {"coeff": _coeff(site), **_loss_settings(site, "valid")}
    scores, labels, axis = _scores_and_labels(site, site.message.softmax_param.axis)
    return _figure(layer.softmax_cost(scores, labels, axis=axis, **settings))


@translates("InfogainLoss")
def _infogain_loss(site: Site) -> list[Tensor]:
    site.expect((2, 3), (0, 2))
    given, (x, _, *fed) = site.message.infogain_loss_param, site.bottoms
    if any(loss_weights(site.message)[1:]):
        raise site.error("takes no loss_weight for its second top.")
    if not (fed or given.source):
        raise site.error("needs its matrix as a third bottom, or in a source file.")
    scores, labels, axis = _scores_and_labels(site, given.axis)
    matrix = fed[0].reshaped(1, fed[0].size).node if fed else _stored_matrix(Path(given.source))
    settings = {"coeff": loss_weights(site.message)[0], **_loss_settings(site, "valid")}
    tops = [_figure(layer.infogain_cost(scores, labels, matrix, axis=axis, **settings))]
    if len(site.message.top) == 2:
        tops.append(x.then(layer.softmax_axis(x.node, axis=site.axis(given.axis))))
    return tops


def _stored_matrix(path: Path) -> Any:
    return blob_to_array(read_message(path, [BlobProto]), f"The matrix in {path}")


@translates("MultinomialLogisticLoss")
def _multinomial_loss(site: Site) -> Tensor:
    coeff, (probabilities, labels) = _coeff(site), site.bottoms
    site.require(labels.node.size == 1, "one label for each row of probabilities")
    return _figure(layer.log_loss_cost(probabilities.node, labels.node, coeff=coeff))


@translates("SigmoidCrossEntropyLoss")
def _sigmoid_loss(site: Site) -> Tensor:
    settings = {"coeff": _coeff(site), **_loss_settings(site, "batch_size")}
    return _figure(layer.sigmoid_cost(*_pair(site), **settings))


@translates("EuclideanLoss")
def _euclidean_loss(site: Site) -> Tensor:
    coeff = _coeff(site)
    return _figure(layer.euclidean_cost(*_pair(site), coeff=coeff))


@translates("HingeLoss")
def _hinge_loss(site: Site) -> Tensor:
    coeff, (scores, labels) = _coeff(site), site.bottoms
    site.require(labels.node.size == 1, "one label for each row of scores")
    norm = HingeLossParameter.Norm.Name(site.message.hinge_loss_param.norm).lower()
    return _figure(layer.hinge_cost(scores.node, labels.node, norm=norm, coeff=coeff))


@translates("ContrastiveLoss")
def _contrastive_loss(site: Site) -> Tensor:
    coeff, given = _coeff(site, 3), site.message.contrastive_loss_param
    site.require(math.prod(site.bottoms[2].shape[1:]) == 1, "one similarity for each pair")
    settings: dict[str, Any] = {"margin": given.margin, "legacy": given.legacy_version}
    return _figure(
        layer.contrastive_cost(*_pair(site), site.bottoms[2].node, coeff=coeff, **settings)
    )


@translates("Accuracy")
def _accuracy(site: Site) -> list[Tensor]:
    site.expect(2, (1, 2))
    given = site.message.accuracy_param
    scores, labels, axis = _scores_and_labels(site, given.axis)
    settings: dict[str, Any] = {"k": given.top_k, "axis": axis, "ignore_label": _ignored(given)}
    tops = [_figure(layer.accuracy(scores, labels, **settings))]
    if len(site.message.top) == 2:
        node = layer.accuracy(scores, labels, "by_class", **settings)
        tops.append(Tensor(node, (1, node.size)).reshaped(node.size))
    return tops
