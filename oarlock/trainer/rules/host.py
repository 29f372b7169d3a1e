"""Updating on the host, between two runs of the step: one for gradients, and one for results."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from oarlock.trainer.rules.base import Arrays, Cost, Fetch, Hyper, Update, UpdateFn


class HostInputs(NamedTuple):
    """What an update starts from, with the gradients clipped and decayed."""

    params: Arrays
    gradients: Arrays
    state: Any


def fetch_inputs(fetch: Fetch) -> HostInputs:
    """Run the step up to the update, and wait for it."""
    state, (params, gradients) = fetch(Update(_Expose()))
    return HostInputs(params, gradients, state)


def computed(params: dict[str, Any], state: Any) -> Update:
    """The update that gives these results. Nothing else may refer to their arrays."""
    return Update(_Adopt(), (), (params, state))


def is_computed(arrays: Sequence[Any]) -> bool:
    """Whether a plan with these arrays has an update that the host has worked out."""
    return any(isinstance(each, dict) for each in arrays)


@dataclass(frozen=True)
class _Expose(UpdateFn):
    is_shareable = True

    def __call__(
        self, gradients: Arrays, state: Any, params: Arrays, hyper: Hyper, cost: Cost
    ) -> tuple[Arrays, Any]:
        return params, (params, gradients)


@dataclass(frozen=True)
class _Adopt(UpdateFn):
    is_shareable = True

    def __call__(
        self, gradients: Arrays, state: Any, params: Arrays, hyper: Hyper, cost: Cost
    ) -> tuple[Arrays, Any]:
        return hyper.arrays[0], hyper.arrays[1]
