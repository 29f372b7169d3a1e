"""SSD's DetectionOutput: decoding boxes, and non-maximum suppression."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.compat.caffe.blobs import Blob
from oarlock.compat.caffe.fillers import Array
from oarlock.compat.caffe.host.layer import BuiltInLayer
from oarlock.compat.caffe.process import notify
from oarlock.proto.caffe_pb2 import DetectionOutputParameter, PriorBoxParameter


class DetectionOutput(BuiltInLayer):
    """From offsets, scores and prior boxes to [1, 1, detections, 7].

    A row is the image's number, the class, the score, and the left, top, right and bottom edges.
    """

    def setup(self, bottom: list[Blob], top: list[Blob]) -> None:
        self.site.expect((3, 4))
        self._given = given = self.site.message.detection_output_param
        self.site.positive("num_classes", given.num_classes)
        if not (given.nms_param.nms_threshold >= 0 and 0 < given.nms_param.eta <= 1):
            raise self.site.error("needs an nms_threshold of at least 0, and an eta in (0, 1].")
        if given.save_output_param.output_directory or given.visualize:
            notify(
                f"Layer {self.site.message.name!r} writes no result files and shows no images "
                f"here. Read its blob {top[0].name!r}."
            )

    def reshape(self, bottom: list[Blob], top: list[Blob]) -> None:
        given, (offsets, scores, priors) = self._given, bottom[:3]
        boxes = 4 * (1 if given.share_location else given.num_classes)
        count = priors.height // 4
        fits = priors.shape[1:] == (2, 4 * count) and offsets.num == scores.num
        sizes = offsets.num * count * boxes, offsets.num * count * given.num_classes
        self.require(
            fits and (offsets.count, scores.count) == sizes,
            f"{boxes} offsets and {given.num_classes} scores for each prior box",
            bottom,
        )
        top[0].reshape(1, 1, 1, 7)

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        images, count = bottom[0].num, bottom[2].height // 4
        priors, variances = bottom[2].data[0].reshape(2, count, 1, 4)
        offsets = bottom[0].data.reshape(images, count, -1, 4)
        scores = bottom[1].data.reshape(images, count, -1)
        with np.errstate(all="ignore"):
            boxes = _decoded(self._given, offsets, priors, variances)
            found = [_detections(self._given, *each) for each in zip(boxes, scores, strict=True)]
        if not any(map(len, found)):
            found = [np.full((1, 6), -1, np.float32)] * images
        rows = np.concatenate([np.insert(each, 0, at, axis=1) for at, each in enumerate(found)])
        top[0].reshape(1, 1, *rows.shape)
        top[0].data[...] = rows

    def backward(self, top: list[Blob], propagate_down: list[bool], bottom: list[Blob]) -> None:
        if top[0].diff.any():
            raise self.site.error("has no gradient, so its top's diff must stay 0.")


def _decoded(
    given: DetectionOutputParameter, offsets: Array, priors: Array, variances: Array
) -> Any:
    moves = offsets if given.variance_encoded_in_target else offsets * variances
    low, high = np.split(priors, 2, axis=-1)
    if given.code_type == PriorBoxParameter.CORNER:
        return priors + moves
    if given.code_type == PriorBoxParameter.CORNER_SIZE:
        return priors + moves * np.tile(high - low, 2)
    centre = (low + high) / 2 + moves[..., :2] * (high - low)
    half = np.exp(moves[..., 2:]) * (high - low) / 2
    return np.concatenate([centre - half, centre + half], axis=-1)


def _detections(given: DetectionOutputParameter, boxes: Array, scores: Array) -> Array:
    """One image's rows of class, score and box: by class, and in each by falling score."""
    nms, parts = given.nms_param, [np.zeros((0, 6), np.float32)]
    least = given.confidence_threshold if given.HasField("confidence_threshold") else -np.inf
    most = nms.top_k if nms.HasField("top_k") and nms.top_k >= 0 else None
    for label, of_class in enumerate(scores.T):
        if label != given.background_label_id:
            places = np.flatnonzero(of_class > least)
            places = places[_falling(of_class[places])][:most]
            own = boxes[places, 0 if given.share_location else label]
            rows = np.column_stack([np.full(len(own), label, np.float32), of_class[places], own])
            parts.append(rows[_unsuppressed(own, nms.nms_threshold, nms.eta)])
    rows = np.concatenate(parts)
    if given.keep_top_k < 0:
        return rows
    return rows[np.sort(_falling(rows[:, 1])[: given.keep_top_k])]


def _falling(scores: Array) -> NDArray[np.intp]:
    return np.argsort(-scores, kind="stable")


def _unsuppressed(boxes: Array, threshold: float, eta: float) -> list[int]:
    """Greedily, the boxes that overlap no earlier kept one by more than the threshold."""
    low, high = boxes[:, :2], boxes[:, 2:]
    areas = (high - low).clip(0).prod(axis=1)
    overlaps, kept, at = np.zeros(len(boxes), np.float32), [], 0
    while len(free := np.flatnonzero(overlaps[at:] <= threshold)):
        kept.append(at := at + int(free[0]))
        common = (np.minimum(high, high[at]) - np.maximum(low, low[at])).clip(0).prod(axis=1)
        overlaps = np.maximum(
            overlaps, np.where(common > 0, common / (areas + areas[at] - common), 0)
        )
        threshold *= eta if threshold > 0.5 else 1
        at += 1
    return kept
