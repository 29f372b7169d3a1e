"""Three steps of SGD equal PyTorch's own."""

import copy

import numpy as np
import optax
import pytest
import torch

from oarlock import infer, parameters, topology
from oarlock.trainer import SGDTrainer, events
from tests.topology.functions.pytorch.architectures import ARCHITECTURES

pytestmark = pytest.mark.slow

RATE = 0.05
CLOSE = {"rtol": 1e-4, "atol": 2e-5}


def torch_loop(net, task, batches):
    net.train()
    rule, costs = torch.optim.SGD(net.parameters(), RATE), []
    for batch in batches:
        rule.zero_grad()
        cost = task.torch_loss(net, batch)
        cost.backward()
        rule.step()
        costs.append(cost.item())
    return costs


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_three_steps_equal_pytorchs(name):
    build, task = ARCHITECTURES[name]
    torch.manual_seed(0)
    net, random = build().eval(), np.random.default_rng(0)
    samples = [task.sample(random) for _ in range(11)]
    start, reference = copy.deepcopy(net.state_dict()), copy.deepcopy(net)
    expected = torch_loop(reference, task, [samples[:4], samples[4:8], samples[8:]])

    model = topology.from_torch(task.loss, net, task.inputs, predict=task.predict)
    pool, costs = parameters.create(model), []

    def note(event):
        if isinstance(event, events.EndIteration):
            costs.append(event.cost)

    SGDTrainer(optax.sgd(RATE)).train(samples, model, pool, batch_size=4, event_handler=note)

    np.testing.assert_allclose(costs, expected, **CLOSE)
    torch.testing.assert_close(model.trained(pool).state_dict(), reference.state_dict(), **CLOSE)
    assert max(abs(each - start[k]).max() for k, each in reference.state_dict().items()) > 1e-3
    assert set(pool) <= set(start)
    torch.testing.assert_close(net.state_dict(), start, rtol=0, atol=0)
    assert not any(each.training for each in net.modules())
    with torch.no_grad():
        predictions = task.torch_predict(reference.eval(), samples[:3])
    for ours, theirs in zip(infer(model, pool, samples[:3]), predictions, strict=True):
        np.testing.assert_allclose(ours, theirs, **CLOSE)
