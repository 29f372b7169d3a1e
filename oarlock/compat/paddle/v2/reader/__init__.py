"""Readers made of readers. A reader is a function that returns an iterator of samples."""

from oarlock.compat.paddle.v2.reader import creator, decorator
from oarlock.compat.paddle.v2.reader.decorator import *  # noqa: F403

__all__ = ["creator", "decorator"]
__all__ += decorator.__all__
