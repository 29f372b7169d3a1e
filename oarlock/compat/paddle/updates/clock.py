"""What Paddle's rules count."""

from typing import NamedTuple

from oarlock.proto import OptimizationConfig

_SHORTEST_BLOCK = 10_000


class Clock(NamedTuple):
    """How far training has come.

    Attributes:
        step, in_pass: The updates so far, and those of them in the current pass.
        block, earlier_block: The updates in the two blocks of the average.
        shortest, longest: The bounds on a block's length.
    """

    shortest: int
    longest: int
    step: int = 0
    samples: int = 0
    pass_id: int = 0
    in_pass: int = 0
    block: int = 0
    earlier_block: int = 0

    @classmethod
    def start(cls, config: OptimizationConfig) -> "Clock":
        """Before the first batch."""
        return cls(min(_SHORTEST_BLOCK, config.max_average_window), config.max_average_window)

    def with_batch(self, size: int) -> "Clock":
        """With so many more samples."""
        return self._replace(samples=self.samples + size)

    def with_update(self, config: OptimizationConfig) -> "Clock":
        """During the next update, and after it. `block` is 0 if that update completes a block."""
        step, block, earlier = self.step + 1, self.block + 1, self.earlier_block
        if block >= max(self.shortest, min(self.longest, int(step * config.average_window))):
            block, earlier = 0, block
        return self._replace(
            step=step, in_pass=self.in_pass + 1, block=block, earlier_block=earlier
        )

    def in_pass_number(self, pass_id: int, config: OptimizationConfig) -> "Clock":
        """In that pass, having ended the current one if it is another."""
        if pass_id == self.pass_id or not self.in_pass:
            return self._replace(pass_id=pass_id)
        longest = self.longest if config.HasField("max_average_window") else self.in_pass
        return self._replace(
            pass_id=pass_id, in_pass=0, shortest=min(self.shortest, self.step), longest=longest
        )
