"""Reading a checkpoint whose model trained parameters that the same script no longer does."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from oarlock.parameters.checkpoints import Saved
from oarlock.proto import ModelConfig
from oarlock.topology.compiler.freezing import matching
from oarlock.topology.compiler.graph import Graph
from oarlock.topology.migrations import migrated

_WINDOW = "window."


def without_retired_parameters(saved: Saved, graph: Graph, freeze: Sequence[str]) -> Saved:
    """`saved`, less the optimizer's state and the sums of parameters that are no longer trained.

    Those are the ones that a migration drops, and those that `freeze` matches only by another name
    than the pool's, which the first release did not look at.
    """
    stored = ModelConfig.FromString(saved.topology)
    kept = {each.name for each in migrated(stored, graph.config).parameters}
    retired = {each.name for each in stored.parameters} - kept
    if "objectives" not in saved.run["settings"]:
        frozen = matching(graph, "freeze", freeze).intersection(saved.run.get("trained", ()))
        retired |= {name for name in frozen if not any(fnmatchcase(name, it) for it in freeze)}
    if not retired:
        return saved
    trained = saved.run["trained"]
    arrays = {
        key: each
        for key, each in saved.arrays.items()
        if not (key.startswith(_WINDOW) or any(_belongs_to(name, key) for name in retired))
    }
    count = sum(key.startswith(_WINDOW) for key in saved.arrays)
    sums = _without([saved.arrays[f"{_WINDOW}{at}"] for at in range(count)], trained, retired)
    arrays |= {f"{_WINDOW}{at}": each for at, each in enumerate(sums)}
    run = {**saved.run, "trained": [name for name in trained if name not in retired]}
    return replace(saved, run=run, arrays=arrays)


def _belongs_to(parameter: str, key: str) -> bool:
    """A built-in rule's state is "optimizer.<name>[<slot>]", and Optax's ends in "/<name>"."""
    path = key.partition(".")[2] if key.startswith(("optimizer.", "average.")) else ""
    return path.startswith(f"{parameter}[") or f"/{parameter}/" in f"/{path}/"


def _without(sums: Sequence[Any], trained: Sequence[str], retired: Collection[str]) -> list[Any]:
    """A window starts with a gradient for each trained parameter, once for each group of costs.

    Its totals, its normalisers and any tables' boolean marks follow.
    """
    gradients = sum(each.dtype != bool for each in sums) - 2
    return [
        each
        for at, each in enumerate(sums)
        if at >= gradients or trained[at % len(trained)] not in retired
    ]
