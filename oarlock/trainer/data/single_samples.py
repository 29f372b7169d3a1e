"""Refusing to train a batch norm on batches of one sample throughout."""

from collections.abc import Sequence

from oarlock.base.errors import DataError

# A reader of ready batches may have no end to wait for.
_MOST_BATCHES = 100


class SingleSamples:
    """Watches a session's batches until one has several samples.

    Attributes:
        layers: Until then, the batch norms that learn no statistics from one sample.
    """

    def __init__(self, layers: Sequence[str]) -> None:
        self.layers = layers
        self._batches = 0

    def note_batch(self, size: int, batch_size: int | None) -> None:
        """Before a batch of `size` samples, from a call with this `batch_size`."""
        self._batches += 1
        if size > 1:
            self.layers = ()
        elif batch_size == 1 or self._batches > _MOST_BATCHES:
            self.end_pass()

    def end_pass(self) -> None:
        """After a whole pass."""
        if self.layers:
            raise DataError(
                f"Every batch has one sample, so batch norm {self.layers[0]!r} cannot learn a mean "
                "and a variance. Use a batch_size of 2 or more, use layer_norm, or if it has "
                f"statistics already, keep them with freeze='_{self.layers[0]}.*'."
            )
