"""What a handler does to the weights counts, or raises."""

import numpy as np
import pytest

from oarlock import ArgumentError, parameters, topology
from oarlock.topology import data_type
from oarlock.trainer import EndIteration, SGDTrainer, optimizer
from tests.trainer.models import OwnPool

pytestmark = pytest.mark.usefixtures("either_step")

# A step at the rate r takes w to w - r * (w - x).
MODEL = topology.from_function(
    lambda p, batch: ((p["w"] - batch["x"][:, None]) ** 2).sum(1) / 2,
    {"w": np.zeros(2)},
    {"x": data_type.array(())},
)


def train(act, pool=None, steps=3, trainer=None):
    pool = parameters.create(MODEL) if pool is None else pool

    def handler(event):
        if isinstance(event, EndIteration):
            act(event, pool)

    trainer = trainer or SGDTrainer(optimizer.Momentum(0.5))
    trainer.train([8.0] * steps, MODEL, pool, event_handler=handler, batch_size=1)
    return pool.get_parameter("w").tolist()


@pytest.mark.parametrize("same_trainer", [False, True])
def test_training_inside_a_handler_counts(same_trainer):
    outer = SGDTrainer(optimizer.Momentum(0.125))
    inner = outer if same_trainer else SGDTrainer(optimizer.Momentum(0.125))

    def replay(event, pool):
        if event.batch_id in (0, 20, 21):
            inner.train([-8.0, 4.0], MODEL, pool, batch_size=1)

    w = 0
    for batch_id in range(24):
        for x in [8, -8, 4] if batch_id in (0, 20, 21) else [8]:
            w -= (w - x) / 8
    assert train(replay, steps=24, trainer=outer) == pytest.approx([w, w])


def by_item(event, pool):
    event.parameters["w"][0] = 0


def in_a_loop(event, pool):
    for each in event.parameters.values():
        each *= 0


@pytest.mark.parametrize(
    "act",
    [
        by_item,
        in_a_loop,
        lambda event, pool: event.parameters["w"][:1].fill(0),
        lambda event, pool: np.clip(w := pool["w"], 0, 1, out=w).sum(),
    ],
)
def test_a_write_that_would_be_lost_raises(act):
    with pytest.raises(ArgumentError, match="copy of parameter 'w'.*assign it back"):
        train(act)


def test_also_with_a_pool_of_the_users():
    with pytest.raises(ArgumentError, match="copy of parameter 'w'"):
        train(by_item, OwnPool({"w": np.zeros(2)}))


def test_an_edited_copy_may_go_to_another_parameter_or_into_a_lent_array():
    target = parameters.ParameterPool({"target": np.zeros(2)})

    def act(event, pool):
        w = pool["w"]
        w *= 0.5
        target["target"] = w + target["target"]
        w = pool["w"]
        w -= 1
        pool.get_parameter("w")[...] = w

    assert train(act, steps=2) == [4.5, 4.5]
    assert target["target"].tolist() == [4.75, 4.75]


def test_a_copy_may_be_edited_if_it_is_assigned_or_kept():
    kept = []

    def act(event, pool):
        event.parameters["w"] *= 0.5
        w = event.parameters["w"]
        w[0] = 0
        pool["w"] = w + 0
        kept[:] = [event.parameters["w"][1:]]
        kept[0] += 1
        event.parameters["w"].copy().fill(9)

    assert train(act) == [0, 2.625]
    assert kept[0] == 3.625
