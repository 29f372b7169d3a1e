"""Reading a window of `accumulate` whose costs counted by sample, and now count by valid label."""

from dataclasses import replace

import numpy as np

from oarlock.parameters.checkpoints import Saved
from oarlock.proto import ModelConfig
from oarlock.trainer.session import Session
from oarlock.trainer.step.accumulate import cost_groups


def with_costs_regrouped(saved: Saved, session: Session) -> Saved:
    """`saved`, with a sum for each group of costs that the session's window has.

    The stored sum of all costs that counted by sample cannot be taken apart. The first group that
    comes of it gets it whole, and each of them gets its normaliser. Where no label is ignored, the
    update is then the one that it would have been.
    """
    loss = session.parts[0].loss
    if not (saved.run.get("window") and loss.mean):
        return saved
    stored = {each.name: each for each in ModelConfig.FromString(saved.topology).layers}

    def had_own_normaliser(name: str) -> bool:
        kind = loss.graph.costs[name]
        is_new = kind.conf.weighs_by_valid_labels and not stored[name].weighs_by_valid_labels
        return kind.has_own_normaliser and not is_new

    groups = cost_groups(loss)
    own = [group for group in groups if had_own_normaliser(group[0])]
    if len(own) == len(groups):
        return saved
    sources = [1 + own.index(group) if group in own else 0 for group in groups]
    is_first = np.array([sources.index(source) == at for at, source in enumerate(sources)])

    count = sum(key.startswith("window.") for key in saved.arrays)
    sums, width = [saved.arrays[f"window.{at}"] for at in range(count)], len(session.trained)
    totals, normalisers, *used = sums[(1 + len(own)) * width :]
    gradients = [
        each if first else np.zeros_like(each)
        for source, first in zip(sources, is_first, strict=True)
        for each in sums[source * width : (source + 1) * width]
    ]
    sums = [*gradients, totals[sources] * is_first, normalisers[sources], *used]
    return replace(saved, arrays=saved.arrays | {f"window.{at}": it for at, it in enumerate(sums)})
