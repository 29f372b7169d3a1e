"""Writing a model as an ONNX file."""

from oarlock.compat.onnx.exporter import export

__all__ = ["export"]
