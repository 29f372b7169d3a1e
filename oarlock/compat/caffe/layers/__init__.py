"""Caffe's layers, each as a few of oarlock's."""

from oarlock.compat.caffe.layers import learned, losses, neurons, shapes, vision  # noqa: F401
from oarlock.compat.caffe.layers.site import TRANSLATORS

__all__ = ["TRANSLATORS"]
