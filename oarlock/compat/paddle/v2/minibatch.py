"""Batches of samples."""

from oarlock.readers import batch

__all__ = ["batch"]
