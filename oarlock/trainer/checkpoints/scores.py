"""The results by which `Checkpoints(keep_best=)` ranks checkpoints. Each manifest has its own."""

import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from oarlock.base.urls import Location
from oarlock.parameters.checkpoints import read_manifest
from oarlock.parameters.store import DeviceStore, Store
from oarlock.trainer.events import EndPass, TestResult, session_at
from oarlock.trainer.handlers.monitor import Monitor
from oarlock.trainer.runtime.agreement import Writes
from oarlock.trainer.session import Session


def scored(checkpoints: Iterable[Location]) -> dict[Location, dict[str, Any]]:
    """The manifest's entry for the score, of those that have one by any figure."""
    manifests = {each: read_manifest(each) for each in checkpoints}
    return {
        each: it["run"]["score"] for each, it in manifests.items() if it and "score" in it["run"]
    }


class _Weights:
    """A pool's, as they are now."""

    def __init__(self, store: Store, names: Sequence[str]) -> None:
        own = store if isinstance(store, DeviceStore) else None
        self._store, self._edits = store, store.edits()
        # Their values could not be compared later, since other processes serve the newest.
        self._spread = {name: store.version(name) for name in names if own and own.is_spread(name)}
        self._writes = Writes(store, [name for name in names if name not in self._spread])

    def have_changed(self) -> bool:
        """A loan is no change, nor is a write of the same values, as when processes share them."""
        if self._edits is not None and self._edits == self._store.edits():
            return False
        is_replaced = any(self._store.version(name) != it for name, it in self._spread.items())
        return is_replaced or bool(self._writes.found())


class KeepBest(Monitor):
    """The handler that notes the latest result. Of two scores, the lower is the better."""

    _latest: tuple[tuple[int | None, int | None], float] | None = None
    _tested: _Weights | None = None

    def score_of(self, session: Session) -> float | None:
        """That of the weights as they are now, if they have one."""
        if self._latest is None or self._latest[0] != (session.clock.steps, session.clock.updates):
            self._tested = None
            return None
        is_of_averages = self._tests and session.options.ema is not None
        if not is_of_averages and (self._tested is None or self._tested.have_changed()):
            self._latest = None
            warnings.warn(
                "A handler wrote to the weights between their result and the save, so keep_best "
                "cannot rank that checkpoint. Write to them at BeginPass or BeginIteration, or "
                "keep the tested weights with handlers.SaveBest.",
                stacklevel=1,
            )
            return None
        return self._latest[1]

    def entries(self, score: float | None) -> dict[str, Any]:
        """What the manifest of a checkpoint with this score gets."""
        if score is None:
            return {}
        value, reader = self._sign * score, self._followed
        return {"score": {"watches": self._watches(), "reader": reader, "value": value}}

    def scores_of(self, checkpoints: Iterable[Location]) -> dict[Location, float]:
        """Those that were measured by the same figure, whether or not its reader was named."""
        return {
            each: self._sign * score["value"]
            for each, score in scored(checkpoints).items()
            if self._watches() in (score["watches"], [*score["watches"], score.get("reader")])
        }

    def _judged(self, event: TestResult | EndPass, improved: bool) -> None:
        value = float(event.cost if self._name == "cost" else event.metrics[self._name])
        place = event.step, self._updates
        if (session := session_at(event)) and session.options.placement.group.rank == 0:
            self._tested = _Weights(session.store, list(session.graph.parameters))
        self._latest = (place, self._sign * value) if math.isfinite(value) else None
