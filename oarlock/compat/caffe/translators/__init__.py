"""Caffe's layers, each as a few of oarlock's."""

from oarlock.compat.caffe.translators import (  # noqa: F401
    forks,
    learned,
    losses,
    neurons,
    recurrent,
    shapes,
    vision,
)
from oarlock.compat.caffe.translators.site import TRANSLATORS

__all__ = ["TRANSLATORS"]
