"""Filling, scaling and one-hot vectors."""

import numpy as np

from oarlock.topology import layer
from tests.topology.catalogue.case import Case, dense, image, integer

POSITIVE = {"scale": lambda drawn: abs(drawn) + 0.5}

CASES = [
    Case(
        "standardize",
        lambda: layer.standardize(image("x", 1, 2, 2), 0, 1, "out"),
        lambda v: ((v["x"] - v["mean"]) / v["scale"]).reshape(-1, 1, 2, 2),
        values=POSITIVE,
    ),
    Case(
        "unstandardize",
        lambda: layer.unstandardize(dense("x", 3), 0, 1, "out"),
        lambda v: v["x"] * v["scale"] + v["mean"],
    ),
    Case(
        "fill_missing",
        lambda: layer.fill_missing(dense("x", 3), name="out", mark=[2]),
        lambda v: np.c_[np.where(np.isnan(v["x"]), v["value"], v["x"]), np.isnan(v["x"][:, 2])],
    ),
    Case(
        "one_hot",
        lambda: layer.one_hot(integer("id", 4), "out"),
        lambda v: np.eye(4)[v["id"]],
        constant=True,
    ),
]
