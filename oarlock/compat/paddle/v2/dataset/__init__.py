"""Of Paddle's data sets, MNIST alone."""

from typing import NoReturn

from oarlock.compat.paddle.v2.dataset import mnist

__all__ = ["mnist"]


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(
        f"Of paddle.dataset, oarlock has mnist and no {name}. Write a reader of its files: a "
        "function that yields each sample as a tuple."
    )
