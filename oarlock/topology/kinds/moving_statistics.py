"""What the batch norms share: when they leave the batch's own statistics aside."""

from collections.abc import Collection
from typing import Any

from oarlock.topology.kinds.base import LayerKind


class MovingStatisticsKind(LayerKind):
    """A layer that normalizes each of its `channels`, and whose state is their statistics."""

    channels: int

    @property
    def tests_on_the_batch(self) -> bool:
        """Whether `use_global_stats=False` asks for the batch's statistics in both modes."""
        return self.conf.HasField("use_global_stats") and not self.conf.use_global_stats

    def learns_statistics(self, frozen: Collection[str]) -> bool:
        """Whether training moves the statistics, given the slots that are `frozen`.

        A mean and a variance belong together, so freezing one of them freezes both.
        """
        return not (self.conf.frozen_statistics or any(self.weights[e].is_state for e in frozen))

    def is_single(self, rows: Any) -> Any:
        """Whether so many rows, a number that may be traced, call for the moving statistics.

        They do where each channel has one value, which its own statistics would turn into 0.
        """
        one_value_a_row = self.output.size == self.channels
        return self.conf.single_row_uses_averages and one_value_a_row and rows == 1
