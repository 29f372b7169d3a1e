"""Reading a checkpoint whose model had parameters that the same script no longer builds."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from oarlock.parameters.checkpoints import Saved
from oarlock.proto import ModelConfig
from oarlock.topology.migrations import migrated

_WINDOW = "window."


def without_retired_parameters(saved: Saved, current: ModelConfig) -> Saved:
    """`saved`, less the optimizer's state and the sums of the parameters that a migration drops."""
    stored = ModelConfig.FromString(saved.topology)
    kept = {each.name for each in migrated(stored, current).parameters}
    retired = {each.name for each in stored.parameters} - kept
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
