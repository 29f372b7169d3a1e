"""The results by which `Checkpoints(keep_best=)` ranks checkpoints. Each manifest has its own."""

import math
from collections.abc import Iterable
from typing import Any

from oarlock.base.urls import Location
from oarlock.parameters.checkpoints import read_manifest
from oarlock.trainer.events import EndPass, TestResult
from oarlock.trainer.handlers.monitor import Monitor
from oarlock.trainer.session import Clock


class KeepBest(Monitor):
    """The handler that notes the latest result. Of two scores, the lower is the better."""

    _latest: tuple[tuple[int | None, int | None], float] | None = None

    def score_at(self, clock: Clock) -> float | None:
        """That of the weights as they are now, if they have one."""
        if self._latest is None or self._latest[0] != (clock.steps, clock.updates):
            return None
        return self._latest[1]

    def entries(self, score: float | None) -> dict[str, Any]:
        """What the manifest of a checkpoint with this score gets."""
        if score is None:
            return {}
        return {"score": {"watches": self._watches(), "value": self._sign * score}}

    def scores_of(self, checkpoints: Iterable[Location]) -> dict[Location, float]:
        """Those that were measured by the same figure."""
        manifests = {each: read_manifest(each) for each in checkpoints}
        stored = {each: it["run"].get("score") for each, it in manifests.items() if it}
        return {
            each: self._sign * score["value"]
            for each, score in stored.items()
            if score and score["watches"] == self._watches()
        }

    def _judged(self, event: TestResult | EndPass, improved: bool) -> None:
        value = float(event.cost if self._name == "cost" else event.metrics[self._name])
        place = event.step, self._updates
        self._latest = (place, self._sign * value) if math.isfinite(value) else None
