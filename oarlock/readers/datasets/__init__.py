"""Well-known data sets, as readers of {"pixel": float32 vector in [0, 1], "label": int}."""

from oarlock.readers.datasets.mnist_family import fashion_mnist, mnist
from oarlock.readers.datasets.uci_digits import digits

__all__ = ["digits", "fashion_mnist", "mnist"]
