"""Finding the layers that cannot learn from batches of one sample."""

from oarlock.topology.compiler.graph import Graph
from oarlock.topology.kinds.array.base import ArrayKind
from oarlock.topology.kinds.moving_statistics import MovingStatisticsKind


def layers_that_need_two_samples(graph: Graph) -> list[str]:
    """The built batch norms that get a single row from one sample, and so learn no statistics.

    Those whose statistics are frozen are not among them. Nor are those on sequences or on images
    of several pixels, where one sample gives several values.
    """
    rows: dict[str, int] = {}
    found = []
    for name, vertex in graph.vertices.items():
        kind, given = vertex.kind, [rows[source] for source, _ in vertex.sources] or [1]
        rows[name] = kind.output_rows(given) if isinstance(kind, ArrayKind) else given[0]
        if isinstance(kind, MovingStatisticsKind) and not kind.output.steps:
            frozen = [slot for slot, each in vertex.slots.items() if each in graph.frozen]
            if kind.learns_statistics(frozen) and kind.is_single(rows[name]):
                found.append(name)
    return found
