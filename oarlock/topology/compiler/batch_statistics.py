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
    found, learning = [], layers_that_learn_statistics(graph)
    for name, vertex in graph.vertices.items():
        kind, given = vertex.kind, [rows[source] for source, _ in vertex.sources] or [1]
        rows[name] = kind.output_rows(given) if isinstance(kind, ArrayKind) else given[0]
        if name in learning and not kind.output.steps and learning[name].is_single(rows[name]):
            found.append(name)
    return found


def layers_that_learn_statistics(graph: Graph) -> dict[str, MovingStatisticsKind]:
    """The built batch norms that normalize by the batch in training."""
    return {
        name: vertex.kind
        for name, vertex in graph.vertices.items()
        if isinstance(vertex.kind, MovingStatisticsKind)
        if vertex.kind.learns_statistics(
            [s for s, it in vertex.slots.items() if it in graph.frozen]
        )
    }
