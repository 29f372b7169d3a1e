"""The interfaces of Paddle, Caffe, Caffe2 and SINGA, as thin translations onto oarlock.

Names are imported on first use, so that each interface loads without the others.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__: list[str] = []

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("caffe", "caffe2", "onnx", "paddle", "singa"):
            return import_module(f"oarlock.compat.{name}")
        raise AttributeError(f"module 'oarlock.compat' has no attribute {name!r}")
