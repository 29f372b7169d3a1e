"""Writing dense and convolutional topologies as ONNX files."""

from oarlock.compat.onnx.exporter import export

__all__ = ["export"]
