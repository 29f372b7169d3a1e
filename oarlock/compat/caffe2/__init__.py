"""Caffe2's messages, and the helpers of `caffe2.python.utils`."""

from oarlock.compat.caffe2 import caffe2_pb2, utils

__all__ = ["caffe2_pb2", "utils"]
