"""Dropout and error clipping."""

import numpy as np

from oarlock.topology import attr, layer
from tests.topology.catalogue.activations import each, sigmoid
from tests.topology.catalogue.case import Case, as_paddle, dense


def mask(output):
    kept = output != 0
    assert kept.any()
    assert not kept.all()
    return {"kept": kept}


def dropout():
    return layer.dropout(dense("x", 8), 0.25, name="out")


def sigmoid_with(**extra):
    return lambda: layer.addto(dense("x", 8), "sigmoid", "out", layer_attr=attr.Extra(**extra))


def clipped_gradients(v, cotangent, training):
    """The clip is at the final output: before dropout and the activation, on the way back."""
    y = each(sigmoid, v["x"])
    if training:
        cotangent = each(lambda g: min(max(g, -0.3), 0.3), cotangent) * v["kept"] / 0.75
    return {"x": cotangent * y * (1 - y)}


CASES = [
    Case(
        "dropout-inverted",
        dropout,
        lambda v: v["x"],
        in_training=lambda v: v["x"] * v["kept"] / 0.75,
        observe=mask,
    ),
    Case(
        "dropout-paddle",
        dropout,
        lambda v: v["x"] * 0.75,
        in_training=lambda v: v["x"] * v["kept"],
        observe=mask,
        edit=as_paddle,
    ),
    Case(
        "dropout-follows-the-activation",
        sigmoid_with(drop_rate=0.5),
        lambda v: each(sigmoid, v["x"]),
        in_training=lambda v: np.where(v["kept"], 2 * each(sigmoid, v["x"]), 0),
        observe=mask,
    ),
    Case(
        "error-clipping",
        sigmoid_with(drop_rate=0.25, error_clipping_threshold=0.3),
        lambda v: each(sigmoid, v["x"]),
        in_training=lambda v: each(sigmoid, v["x"]) * v["kept"] / 0.75,
        observe=mask,
        gradients=clipped_gradients,
    ),
]
