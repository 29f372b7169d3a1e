"""Drawing a combination of the trainer's features, and comparing it with `reference_loop`.

To check the seeds from 0 to 199, with `devices=` if there are several:

    python -m tests.trainer.combinations 0 200

Under `oarlock launch -n 3`, the weights are sharded across the processes.
"""

import random
import sys
import tempfile
import warnings
from dataclasses import dataclass, replace
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from oarlock import ArgumentError, DivergenceError, distributed, parameters, topology
from oarlock.topology import data_type
from oarlock.trainer import (
    EndIteration,
    EndPass,
    Objective,
    SGDTrainer,
    StopTraining,
    TestResult,
    optimizer,
)
from oarlock.trainer.runtime.executor import Executor
from oarlock.trainer.runtime.lockstep import Lockstep
from tests.trainer import reference_loop


def slowing(step):
    return 0.03 / step**0.5


def compiled(value, gradient, velocity, *, step):
    """Its later steps can be predicted, so its bursts grow. Those of `slowing` stay at one step."""
    velocity[...] = 0.5 * velocity + gradient
    value -= 0.03 / step**0.5 * velocity


def on_the_host(value, gradient, velocity, *, step):
    compiled(value, gradient / max(float(np.linalg.norm(gradient)), 1), velocity, step=step)


RULES = {
    "plain": lambda: optimizer.Momentum(0.03),
    "scheduled": lambda: optimizer.Momentum(slowing, 0.5),
    "adam": lambda: optimizer.Adam(0.02, beta2=0.99, epsilon=0.01),
    "compiled": lambda: compiled,
    "on the host": lambda: on_the_host,
    "optax adam": lambda: optax.adam(0.02, b2=0.99, eps=0.01),
    "optax momentum": lambda: optax.sgd(0.03, momentum=0.5),
}


def norm(tree):
    return jnp.sqrt(sum(jnp.square(each).sum() for each in jax.tree.leaves(tree)))


def sharpness_aware(loss, params, batch, key):
    cost, first = jax.value_and_grad(lambda p: loss(p, batch).mean())(params)
    nearby = jax.tree.map(lambda p, g: p + 0.05 * g / (norm(first) + 1e-3), params, first)
    return cost, jax.grad(lambda p: loss(p, batch).mean())(nearby)


def clipped_by_sample(loss, params, batch, key):
    def one(sample):
        found = jax.grad(lambda p: loss(p, jax.tree.map(lambda x: x[None], sample))[0])(params)
        return jax.tree.map(lambda g: g / jnp.maximum(norm(found), 1), found)

    return loss(params, batch).mean(), jax.tree.map(lambda g: g.mean(axis=0), jax.vmap(one)(batch))


GRADIENTS = {"sharpness aware": sharpness_aware, "clipped by sample": clipped_by_sample}


class Goal(NamedTuple):
    """The arguments of an `Objective`."""

    cost: str
    rule: str
    only: tuple | None = None
    every: int = 1


@dataclass(frozen=True)
class Case:
    """The trainer's arguments under their own names, and what the model and the run have.

    Attributes:
        step: The loss reads its argument `step`.
        quantised: There is an int8 leaf, and a bfloat16 one for `freeze` to name.
        half: There is a bfloat16 leaf that may be trained.
        writes: The steps after which a handler halves a weight.
        watches: A handler reads each cost at once, and so waits for each step.
        stop: The step after which a second run is stopped, and then resumed.
        poisoned: The batch, from 0, that holds a NaN.
    """

    seed: int = 0
    losses: tuple = ("fit",)
    rule: str = "adam"
    objectives: tuple = ()
    only: tuple | None = None
    freeze: tuple = ()
    gradient: str | None = None
    accumulate: int = 1
    ema: float | None = None
    clip_norm: float | None = None
    skip_nonfinite: int = 0
    devices: object = None
    shard_weights: object = False
    remat: tuple = ()
    step: bool = False
    weighted: bool = False
    ragged: bool = False
    quantised: bool = False
    half: bool = False
    state: bool = False
    bursts: bool = True
    passes: int = 2
    batch_size: int = 4
    samples: int = 28
    tests: bool = False
    writes: tuple = ()
    watches: bool = False
    stop: int | None = None
    poisoned: int | None = None


def drawn(seed):
    """The combination of this seed."""
    rng = random.Random(seed)

    def chance(share):
        return rng.random() < share

    half, quantised = chance(0.4), chance(0.4)
    back = ("back.*", "half") if half else ("back.*",)
    costs = rng.sample(["fit", "size"], rng.choice([0, 0, 0, 1, 2, 2, 2]))
    objectives = tuple(
        Goal(cost, rng.choice(list(RULES)), rng.choice([None, only]), rng.choice([1, 1, 2, 3]))
        for cost, only in zip(costs, [back, ("front.w",)], strict=False)
    )
    # A burst's successor starts only after about fifty undisturbed steps.
    batches = rng.choice([5, 7, 11, 40, 150])
    steps = range(1, 2 * batches + 1)
    poisoned = rng.randrange(3, batches) if chance(0.2) else None
    case = Case(
        seed=seed,
        losses=("fit", "size") if objectives or chance(0.4) else ("fit",),
        rule=rng.choice(list(RULES)),
        objectives=objectives,
        only=rng.choice([back, ("*.w",)]) if chance(0.25) else None,
        freeze=("scale",) * quantised + (rng.choice(["back.b", "front.*"]),) * chance(0.25),
        gradient=rng.choice(list(GRADIENTS)) if chance(0.3) else None,
        accumulate=rng.choice([2, 3]) if chance(0.15 if objectives else 0.6) else 1,
        ema=rng.choice([None, 0.8]),
        clip_norm=rng.choice([None, None, 0.7]),
        step=chance(0.5),
        weighted=chance(0.5),
        ragged=chance(0.3),
        quantised=quantised,
        half=half,
        state=chance(0.5),
        bursts=chance(0.7),
        samples=4 * batches - rng.choice([0, 0, 1, 3]),
        tests=chance(0.3),
        writes=tuple(rng.sample(steps, rng.choice([0, 1, 3]))),
        watches=chance(0.3),
        stop=rng.choice(steps[:poisoned]) if chance(0.5) else None,
        poisoned=poisoned,
        remat=((), ("back.*",), ("front.*", "back.w"))[seed % 3],
    )
    if poisoned is None and chance(0.3):
        return replace(case, skip_nonfinite=1, poisoned=rng.randrange(batches))
    return case


def refusal(case, start):
    """The words by which the manual says that this is refused, and whether that needs the model."""
    if case.accumulate > 1 and len(case.objectives) > 1:
        return "accumulate does not go with several objectives", False
    if case.accumulate > 1 and any(each.every > 1 for each in case.objectives):
        return "accumulate does not go with an Objective's every", False
    choices = [each.only for each in case.objectives] or [None]
    if not all(reference_loop.trained_names(case, start, only) for only in choices):
        return "no parameter to train", True
    two_normalisers = case.weighted and len(case.losses) > 1 and not case.objectives
    if case.gradient and case.accumulate > 1 and two_normalisers:
        return "gradient does not go with accumulate", True
    return None


def model_of(case):
    def errors(params, batch, shift, target):
        x = batch["x"].values if case.ragged else batch["x"]
        if case.quantised:
            assert (params["scale"].dtype, params["base"].dtype) == (jnp.bfloat16, jnp.int8)
            x, shift = x * params["scale"], shift + 0.01 * params["base"]
        hidden = jnp.tanh(x * params["front"]["w"] + shift)
        return hidden @ params["back"]["w"] + params["back"]["b"] - target

    def pull(params):
        """Zero, with a gradient that is exact in bfloat16 for a whole batch."""
        if not case.half:
            return 0
        assert params["half"].dtype == jnp.bfloat16
        total = params["half"].astype(jnp.float32).sum()
        return (total - jax.lax.stop_gradient(total)) / 4

    def by_sample(values, batch):
        return (values * batch["x"].mask).sum(axis=1) if case.ragged else values

    def fit(params, batch, step=None, state=None):
        y = batch["y"].values if case.ragged else batch["y"]
        error = errors(params, batch, -state["mean"] if state else 0, y)
        costs = error**2 * (1 if step is None else 1 + 1 / step)
        if case.weighted:
            weights = batch["weight"][:, None] * batch["x"].mask if case.ragged else batch["weight"]
            metric = topology.weighted(jnp.abs(error), weights)
            result = topology.weighted(costs + pull(params), weights), {"error": metric}
        else:
            metric = by_sample(jnp.abs(error), batch)
            result = by_sample(costs, batch) + pull(params), {"error": metric}
        if not state:
            return result
        x, mask = batch["x"] if case.ragged else (batch["x"], jnp.ones(len(y)))
        mean = 0.9 * state["mean"] + 0.1 * x.reshape(-1, 3).sum(axis=0) / mask.sum()
        return result, {"mean": mean, "calls": state["calls"] + 1}

    def size(params, batch, state=None):
        costs = by_sample(0.5 * errors(params, batch, 0, 1) ** 2, batch) + pull(params)
        return (costs, {**state, "calls": state["calls"] + 1}) if state else costs

    # oarlock goes by the names of a function's arguments.
    losses = {
        (False, False): (lambda p, b: fit(p, b), lambda p, b: size(p, b)),
        (True, False): (lambda p, b, step: fit(p, b, step), lambda p, b: size(p, b)),
        (False, True): (lambda p, b, state: fit(p, b, None, state), size),
        (True, True): (fit, size),
    }[case.step, case.state]
    params = {
        "front": {"w": np.float32([0.6, -0.4, 0.9])},
        "back": {"w": np.full(3, 0.3), "b": 0.1},
    }
    if case.quantised:
        params |= {"base": np.int8([-128, 5, 127]), "scale": np.array([1.5, 0.7, -1], jnp.bfloat16)}
    if case.half:
        # In bfloat16, the first would round every update away.
        params["half"] = np.array([8, -1], jnp.bfloat16)
    steps = (None,) * case.ragged
    shapes = {"x": (*steps, 3), "y": steps, "weight": ()}
    return topology.from_function(
        dict(zip(case.losses, losses, strict=True)) if len(case.losses) > 1 else losses[0],
        params,
        {name: data_type.array(shape) for name, shape in shapes.items()},
        **({"state": {"mean": np.zeros(3), "calls": 0}} if case.state else {}),
    )


def samples_of(case):
    """Those to train on, and those to test on. One batch has no weight at all."""
    rng, samples = np.random.default_rng(case.seed), []
    for at in range(case.samples + 8):
        x = rng.normal(0.3, 1, (rng.integers(1, 4), 3) if case.ragged else 3).astype(np.float32)
        weight = 0 if at // case.batch_size == 1 else rng.integers(3)
        samples.append({"x": x, "y": np.sin(x.sum(axis=-1)), "weight": float(weight)})
    if case.poisoned is not None:
        sample = samples[case.poisoned * case.batch_size]
        sample.update(x=sample["x"] * np.nan, weight=1.0)
    return samples[:-8], samples[-8:]


def trainer_of(case):
    objectives = [
        Objective(each.cost, RULES[each.rule](), only=each.only, every=each.every)
        for each in case.objectives
    ]
    names = ("only", "freeze", "accumulate", "ema", "clip_norm", "skip_nonfinite", "remat")
    names += ("devices", "shard_weights")
    return SGDTrainer(
        objectives or RULES[case.rule](),
        gradient=GRADIENTS.get(case.gradient),
        **{name: getattr(case, name) for name in names},
    )


def trained(case, model, checkpoint=None, stop=None):
    """All that can be seen of one call of `train`, by a new trainer on a new pool."""
    trainer, pool, events, diverged_at = trainer_of(case), parameters.create(model), [], None
    kinds = {EndIteration: "batch", TestResult: "test", EndPass: "pass"}

    def handle(event):
        if type(event) in kinds:
            events.append(event)
        if isinstance(event, EndIteration):
            if case.watches:
                assert np.isfinite(event.cost) != event.skipped
            if event.step in case.writes:
                event.parameters["back.w"] *= 0.5
            if event.step == stop:
                raise StopTraining

    samples, test_samples = samples_of(case)
    arguments = case.passes, test_samples if case.tests else None, handle, case.batch_size
    with mock.patch.object(Executor, "speculates", case.bursts), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The update equation on_the_host runs on the host")
        try:
            trainer.train(samples, model, pool, *arguments, checkpoint=checkpoint)
        except DivergenceError as error:
            diverged_at = error.step
            events = [each for each in events if each.step < diverged_at]
    return {
        "events": [(kinds[type(e)], e.step, e.num_samples, *figures(e)) for e in events],
        "diverged_at": diverged_at,
        "weights": dict(pool),
        "averages": dict(trainer.averaged(model, pool)) if case.ema and not stop else None,
        "optimizer": trainer.optimizer_state(model, pool),
    }


def figures(event):
    return (0, {}) if getattr(event, "skipped", False) else (event.cost, event.metrics)


def assert_close(found, wanted, what):
    assert found.keys() == wanted.keys(), what
    for name, each in wanted.items():
        actual = np.ravel(found[name]).astype(float)
        np.testing.assert_allclose(actual, np.ravel(each), 1e-4, 2e-5, err_msg=f"{what}: {name}")


def slots_by_name(state, goal):
    """Optax's own tree, in the form that the other rules' state has."""
    if not goal.rule.startswith("optax"):
        return state
    if goal.rule == "optax adam":
        assert state[0].count == goal.updates
    slots = {}
    for tree in (state[0].mu, state[0].nu) if goal.rule == "optax adam" else (state[0].trace,):
        for path, leaf in jax.tree.leaves_with_path(tree):
            slots.setdefault(jax.tree_util.keystr(path, simple=True, separator="."), []).append(
                leaf
            )
    return slots


def assert_as_the_reference(case, start, run):
    wanted = reference_loop.Run(case, start, *samples_of(case))
    assert run["diverged_at"] == wanted.diverged_at
    assert [each[:3] for each in run["events"]] == [each[:3] for each in wanted.events]
    for ours, theirs in zip(run["events"], wanted.events, strict=True):
        assert_close({"cost": ours[3], **ours[4]}, {"cost": theirs[3], **theirs[4]}, ours[:2])
    assert_close(run["weights"], wanted.weights, "weights")
    if case.ema:
        assert_close(run["averages"], wanted.averages(), "averages")
    states = [run["optimizer"][each.cost] for each in case.objectives] or [run["optimizer"]]
    for state, goal in zip(states, wanted.goals, strict=True):
        assert_close(slots_by_name(state, goal), goal.state, "optimizer")
    moving = {name for goal in wanted.goals for name in goal.names}
    for name, before in start.items():
        assert run["weights"][name].dtype == (np.float32 if name in moving else before.dtype), name


def check(case, folder):
    """`folder` is for the checkpoints."""
    print(case)
    model = model_of(case)
    start = dict(parameters.create(model))
    if refused := refusal(case, start):
        words, needs_model = refused
        with pytest.raises(ArgumentError, match=words):
            trained(case, model) if needs_model else trainer_of(case)
        return
    unbroken = trained(case, model)
    assert_as_the_reference(case, start, unbroken)
    if case.stop:
        first, second = trained(case, model, folder, case.stop), trained(case, model, folder)
        assert first["events"][-1][:2] == ("batch", case.stop)
        np.testing.assert_equal(second | {"events": first["events"] + second["events"]}, unbroken)


def on_devices(seed):
    """For four devices. The weights have three values each, so three devices shard them."""
    mesh = jax.sharding.Mesh(np.array([jax.devices()[:3]]), ("data", "model"))
    patterns = {"*.w": jax.sharding.PartitionSpec("model")}
    sharded = {"devices": mesh, "shard_weights": patterns}
    return [{"devices": 2}, sharded, {"devices": "all"}, sharded][seed % 4]


IN_TWO_PROCESSES = Case(
    losses=("fit", "size"),
    objectives=(Goal("fit", "adam", ("back.*",)), Goal("size", "optax momentum", None, 2)),
    ema=0.8,
    devices="all",
    weighted=True,
    state=True,
    samples=27,
    writes=(3,),
    stop=9,
    skip_nonfinite=1,
    poisoned=4,
)

if __name__ == "__main__":
    warnings.simplefilter("error")
    distributed.initialize()
    if distributed.world_size() > 1:
        Lockstep.calm_steps_needed = 2
        check(IN_TWO_PROCESSES, "run")
        mesh = jax.make_mesh((1, jax.device_count()), ("data", "model"))
        patterns = {"*.w": jax.sharding.PartitionSpec("model")} if mesh.size == 3 else False
        for seed in range(*map(int, sys.argv[1:] or [0])):
            where = {"devices": mesh if patterns else "all", "shard_weights": patterns}
            check(replace(drawn(seed), **where), f"run-{seed}")
    else:
        for seed in range(*map(int, sys.argv[1:])):
            where = on_devices(seed) if jax.device_count() > 1 else {}
            with tempfile.TemporaryDirectory() as folder:
                check(replace(drawn(seed), **where), folder)
