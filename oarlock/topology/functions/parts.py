"""What a library knows of a model's leaves, beyond their names in the pool."""

from dataclasses import dataclass, field


@dataclass(eq=False)
class Parts:
    """It tells `freeze=` and `only=` which leaves go together. A plain function's is empty.

    Attributes:
        aliases: A leaf's other names, by slot: a tied weight's, or a statistic's in its module.
        streams: The slots of random streams, which belong to no module.
    """

    aliases: dict[str, set[str]] = field(default_factory=dict)
    streams: set[str] = field(default_factory=set)
