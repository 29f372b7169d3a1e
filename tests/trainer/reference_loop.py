"""What the manual says that a trainer does, as a plain loop in float64 NumPy.

It imports neither oarlock nor JAX. The model is that of `combinations.py`, with its backward pass
derived by hand.
"""

from collections import defaultdict
from fnmatch import fnmatchcase
from types import SimpleNamespace

import numpy as np

TRAINABLE = ("back.b", "back.w", "front.w", "half", "scale")


def forward(case, loss, weights, batch, step):
    """One loss's sums with their normalisers by name, and the gradients of its cost's sum."""
    is_fit = loss == "fit"
    is_weighted = is_fit and case.weighted
    x = np.concatenate([np.reshape(each["x"], (-1, 3)) for each in batch]).astype(float)
    y = np.concatenate([np.ravel(each["y"]) for each in batch]) if is_fit else 1
    share = np.concatenate(
        [np.full(np.size(each["y"]), each["weight"] if is_weighted else 1.0) for each in batch]
    )
    normaliser = share.sum() if is_weighted else len(batch)

    scaled = x * weights.get("scale", 1)
    shift = 0.01 * weights.get("base", 0) - (weights.get("state.mean", 0) if is_fit else 0)
    hidden = np.tanh(scaled * weights["front.w"] + shift)
    error = hidden @ weights["back.w"] + weights["back.b"] - y
    factor = (1 + 1 / step if case.step else 1) if is_fit else 0.5
    sums = {loss: np.array([factor * share @ error**2, normaliser])}
    if is_fit:
        sums["error"] = np.array([share @ np.abs(error), normaliser])

    upstream = 2 * factor * share * error
    gradients = {
        "back.b": upstream.sum(keepdims=True),
        "back.w": upstream @ hidden,
        "front.w": upstream @ ((1 - hidden**2) * scaled) * weights["back.w"],
        "half": np.full(2, normaliser / 4),
    }
    return sums, gradients


def mean(total, normaliser):
    return total / normaliser if normaliser else 0 * total


def norm(arrays):
    return np.sqrt(sum(np.square(each).sum() for each in arrays.values()))


def in_bfloat16(array):
    fraction, exponent = np.frexp(array)
    return np.ldexp(np.round(fraction * 2**8), exponent - 8)


def mean_gradients(case, goal, weights, batch, step):
    found = dict.fromkeys(goal.names, 0)
    for loss in goal.losses:
        sums, gradients = forward(case, loss, weights, batch, step)
        found = {name: it + mean(gradients[name], sums[loss][1]) for name, it in found.items()}
    return found


def sharpness_aware(case, goal, weights, batch, step):
    first = mean_gradients(case, goal, weights, batch, step)
    nearby = {name: weights[name] + 0.05 * it / (norm(first) + 1e-3) for name, it in first.items()}
    return mean_gradients(case, goal, weights | nearby, batch, step)


def clipped_by_sample(case, goal, weights, batch, step):
    """A sample alone is normalised by its even share of the whole batch's normaliser."""
    singles = [dict.fromkeys(goal.names, 0) for _ in batch]
    for loss in goal.losses:
        share = forward(case, loss, weights, batch, step)[0][loss][1] / len(batch)
        for sample, single in zip(batch, singles, strict=True):
            gradients = forward(case, loss, weights, [sample], step)[1]
            for name in goal.names:
                found = mean(gradients[name], share)
                single[name] += in_bfloat16(found) if name == "half" else found
    return {n: np.mean([it[n] / max(norm(it), 1) for it in singles], axis=0) for n in goal.names}


OWN_GRADIENTS = {"sharpness aware": sharpness_aware, "clipped by sample": clipped_by_sample}


def updated(rule, value, gradient, state, number):
    """The value and the state after the update of this number."""
    if rule == "plain":
        return value - 0.03 * gradient, state
    if rule in ("adam", "optax adam"):
        first, second = 0.9 * state[0] + 0.1 * gradient, 0.99 * state[1] + 0.01 * gradient**2
        size = np.sqrt(second / (1 - 0.99**number)) + 0.01
        return value - 0.02 * first / (1 - 0.9**number) / size, [first, second]
    if rule == "on the host":
        gradient = gradient / max(np.linalg.norm(gradient), 1)
    velocity = 0.5 * state[0] + gradient
    rate = 0.03 if rule == "optax momentum" else 0.03 / np.sqrt(number)
    return value - rate * velocity, [velocity]


def matches(name, patterns):
    return patterns is None or any(fnmatchcase(name, each) for each in patterns)


def trained_names(case, weights, only):
    names = [name for name in TRAINABLE if name in weights and not matches(name, case.freeze)]
    return [name for name in names if matches(name, case.only) and matches(name, only)]


class Run:
    """Trains on construction.

    Attributes:
        events: Each event's kind, step, number of samples, cost and metrics.
        goals: For each objective, or for the one rule: its `state` by name, and its `updates`.
        diverged_at: The step of the first batch that holds a NaN, unless that is skipped.
    """

    def __init__(self, case, start, samples, test_samples):
        self.case = case
        self.weights = {name: np.array(each, float).ravel() for name, each in start.items()}
        given = [([it.cost], it.rule, it.only, it.every) for it in case.objectives]
        self.goals = [self._goal(*each) for each in given or [(case.losses, case.rule, None, 1)]]
        self.events, self.history, self.window = [], [], []
        self.step, self.skipped, self.diverged_at = 0, 0, None
        for _ in range(case.passes):
            totals, count = defaultdict(int), 0
            for at in range(0, len(samples), case.batch_size):
                batch = samples[at : at + case.batch_size]
                if not any(np.isnan(each["x"]).any() for each in batch):
                    sums, count = self._train_on(batch), count + len(batch)
                    self._announce("batch", len(batch), sums)
                    for name, each in sums.items():
                        totals[name] += each
                elif case.skip_nonfinite:
                    self.step, self.skipped = self.step + 1, self.skipped + 1
                    self.events.append(("batch", self.step, len(batch), 0, {}))
                else:
                    self.diverged_at = self.step + 1
                    return
                if self.step in case.writes:
                    self.weights["back.w"] = 0.5 * self.weights["back.w"]
            if self.window:
                self._apply_window()
            if case.tests:
                weights, sums = self.averages() if case.ema else self.weights, {}
                for loss in (loss for goal in self.goals for loss in goal.losses):
                    sums |= forward(case, loss, weights, test_samples, self.step)[0]
                self._announce("test", len(test_samples), sums)
            self._announce("pass", count, totals)

    def averages(self):
        """The weights, with the moving average of those that are trained and of the statistic."""
        moving = {name for goal in self.goals for name in goal.names} | {"state.mean"}
        shares = self.case.ema ** np.arange(len(self.history))[::-1]
        return self.weights | {
            name: np.average([each[name] for each in self.history], axis=0, weights=shares)
            for name in moving.intersection(self.weights)
        }

    def _goal(self, losses, rule, only, every):
        names, slots = trained_names(self.case, self.weights, only), 2 if "adam" in rule else 1
        state = {name: [0 * self.weights[name]] * slots for name in names}
        return SimpleNamespace(
            losses=losses, rule=rule, every=every, names=names, state=state, updates=0
        )

    def _train_on(self, batch):
        case, reported = self.case, {}
        self.step += 1
        for goal in self.goals:
            parts = []
            for loss in goal.losses:
                sums, gradients = forward(case, loss, self.weights, batch, self.step)
                parts.append((gradients, sums[loss][1]))
                reported |= sums
            if (self.step - self.skipped) % goal.every:
                continue
            if case.gradient:
                own = OWN_GRADIENTS[case.gradient](case, goal, self.weights, batch, self.step)
                count = parts[0][1] if case.accumulate > 1 else 1
                parts = [({name: count * each for name, each in own.items()}, count)]
            if case.state:
                self._move_state(goal.losses, batch)
            if case.accumulate > 1:
                self.window.append(parts)
            else:
                self._update(goal, [parts])
        if case.accumulate == 1:
            self.history.append(dict(self.weights))
        elif len(self.window) == case.accumulate:
            self._apply_window()
        return reported

    def _move_state(self, losses, batch):
        self.weights["state.calls"] = self.weights["state.calls"] + len(losses)
        if "fit" in losses:
            x = np.concatenate([np.reshape(each["x"], (-1, 3)) for each in batch])
            self.weights["state.mean"] = 0.9 * self.weights["state.mean"] + 0.1 * x.mean(axis=0)

    def _apply_window(self):
        self._update(self.goals[0], self.window)
        self.history.append(dict(self.weights))
        self.window = []

    def _update(self, goal, batches):
        """Each batch has, for each cost, the gradients of its sum and its normaliser."""
        gradients = dict.fromkeys(goal.names, 0)
        for parts in zip(*batches, strict=True):
            normaliser = sum(count for _, count in parts)
            for name in goal.names:
                gradients[name] += mean(sum(each[name] for each, _ in parts), normaliser)
        limit = self.case.clip_norm
        factor = limit / max(norm(gradients), limit) if limit else 1
        goal.updates += 1
        for name, each in gradients.items():
            self.weights[name], goal.state[name] = updated(
                goal.rule, self.weights[name], factor * each, goal.state[name], goal.updates
            )

    def _announce(self, kind, count, sums):
        costs = {loss: mean(*sums[loss]) for goal in self.goals for loss in goal.losses}
        metrics = dict(costs) if self.case.objectives else {}
        if "error" in sums:
            metrics["error"] = mean(*sums["error"]) if sums["error"][1] else np.nan
        cost = sum(costs[loss] for loss in self.goals[0].losses)
        self.events.append((kind, self.step, count, cost, metrics))
