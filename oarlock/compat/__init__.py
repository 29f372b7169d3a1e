"""The interfaces of Paddle, Caffe, Caffe2, SINGA and ONNX, as thin translations onto oarlock.

Names are imported on first use, so that each interface loads without the others.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["caffe", "caffe2", "onnx", "paddle", "singa"]

if TYPE_CHECKING:
    from oarlock.compat import caffe, caffe2, onnx, paddle, singa
else:

    def __getattr__(name: str) -> object:
        if name in __all__:
            return import_module(f"oarlock.compat.{name}")
        raise AttributeError(f"module 'oarlock.compat' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
