"""Of Paddle's data sets, MNIST alone."""

from oarlock.compat.paddle.v2.dataset import mnist

__all__ = ["mnist"]
