"""Training a module with oarlock, beside PyTorch's own loop."""

import copy

import numpy as np
import optax
import torch

from oarlock import infer, parameters, topology
from oarlock.trainer import SGDTrainer, events

RATE = 0.05
CLOSE = {"rtol": 1e-4, "atol": 2e-5}


def samples_of(task, count=11):
    random = np.random.default_rng(0)
    return [task.sample(random) for _ in range(count)]


def torch_loop(net, task, samples, batch_size=4):
    """Train `net`, and give each batch's cost."""
    rule, costs = torch.optim.SGD(net.train().parameters(), RATE), []
    for start in range(0, len(samples), batch_size):
        rule.zero_grad()
        cost = task.torch_loss(net, samples[start : start + batch_size])
        cost.backward()
        rule.step()
        costs.append(cost.item())
    return costs


def train(model, samples, batch_size=4, **options):
    """A trained pool, and each batch's cost."""
    pool, costs = parameters.create(model), []

    def note(event):
        if isinstance(event, events.EndIteration):
            costs.append(event.cost)

    trainer = SGDTrainer(optax.sgd(RATE), **options)
    trainer.train(samples, model, pool, batch_size=batch_size, event_handler=note)
    return pool, costs


def assert_trains_as_in_torch(build, task, count=11, **options):
    """Three steps give the same costs, weights, buffers and predictions. `net` stays as it was."""
    torch.manual_seed(0)
    net = build().eval()
    torch.manual_seed(0)
    reference, samples, start = build(), samples_of(task, count), copy.deepcopy(net.state_dict())
    expected = torch_loop(reference, task, samples)

    model = topology.from_torch(task.loss, net, task.inputs, predict=task.predict, **options)
    pool, costs = train(model, samples)

    np.testing.assert_allclose(costs, expected, **CLOSE)
    torch.testing.assert_close(model.trained(pool).state_dict(), reference.state_dict(), **CLOSE)
    assert max(abs(each - start[k]).max() for k, each in reference.named_parameters()) > 1e-3
    torch.testing.assert_close(net.state_dict(), start, rtol=0, atol=0)
    assert not any(each.training for each in net.modules())
    with torch.no_grad():
        predictions = task.torch_predict(reference.eval(), samples[:3])
    for ours, theirs in zip(infer(model, pool, samples[:3]), predictions, strict=True):
        np.testing.assert_allclose(ours, theirs, **CLOSE)
    return model, pool
