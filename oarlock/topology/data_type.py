"""The types of the fields in a sample."""

from dataclasses import dataclass

from oarlock.base.checks import whole_number

__all__ = ["InputType", "dense_vector", "integer_value"]

# Paddle's numbers, which InputTypeConfig stores.
DENSE = 0
INTEGER = 3


@dataclass(frozen=True, kw_only=True)
class InputType:
    """What one field of a sample holds. Make one with the functions of this module."""

    dim: int
    type: int
    seq_type: int = 0

    def __repr__(self) -> str:
        if self.seq_type == 0 and self.type in (DENSE, INTEGER):
            return f"{'dense_vector' if self.type == DENSE else 'integer_value'}({self.dim})"
        return f"InputType(dim={self.dim}, type={self.type}, seq_type={self.seq_type})"


def dense_vector(dim: int) -> InputType:
    """`dim` real numbers, as a list or an array."""
    return InputType(dim=whole_number("dim", dim, most=2**31 - 1), type=DENSE)


def integer_value(value_range: int) -> InputType:
    """One whole number from 0 to `value_range - 1`, such as a class label."""
    return InputType(dim=whole_number("value_range", value_range, most=2**31 - 1), type=INTEGER)
