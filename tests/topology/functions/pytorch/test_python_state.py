"""What a module keeps outside its tensors and its graph: flags, closures and shared memory."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from oarlock import ArgumentError, ConfigError, infer, parameters, topology
from tests.topology.functions.pytorch.architectures import RWKV, Causal, small
from tests.topology.functions.pytorch.comparing import CLOSE, assert_trains_as_in_torch
from tests.topology.functions.pytorch.tasks import Classify

pytestmark = pytest.mark.slow

TASK = Classify(3)


class Centred(nn.Linear):
    """It starts from the first batch, as Glow's ActNorm does."""

    def __init__(self):
        super().__init__(3, 3)
        self.is_ready = False

    def forward(self, x):
        if not self.is_ready:
            self.bias.data = -x.mean(0)
            self.is_ready = True
        return super().forward(x)


def test_a_flag_for_the_first_call_is_refused_until_that_call_is_made():
    def called():
        net = Centred()
        net(torch.ones(2, 3))
        return net

    with pytest.raises(ConfigError, match=r"keeps 'is_ready'.*call the module once"):
        topology.from_torch(TASK.loss, Centred(), TASK.inputs)
    assert_trains_as_in_torch(called, TASK)


def test_rwkv_rescales_its_weights_once_however_often_it_is_called():
    def loss(net, batch):
        return net(batch["ids"]).logits.sum(axis=(1, 2))

    def twice(net, batch):
        net(batch["ids"])
        return net(batch["ids"]).logits

    torch.manual_seed(0)
    net = small(Causal, "rwkv", **RWKV, rescale_every=1)()
    inputs, ids = {"ids": topology.data_type.array(2, dtype="int32")}, np.int32([[3, 4]] * 24)
    model = topology.from_torch(loss, net, inputs, predict=twice)
    found = infer(model, parameters.create(model), ids)
    np.testing.assert_allclose(found, net.eval()(torch.tensor(ids)).logits.detach(), **CLOSE)
    with pytest.raises(ConfigError, match=r"'layers_are_rescaled'.*call the module once"):
        topology.from_torch(loss, net, inputs)


class Tapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last, self.seen = nn.Linear(3, 3), nn.Linear(3, 3), torch.zeros(3)
        self.first.register_forward_hook(lambda _, __, y: setattr(self, "seen", y.mean(0)))
        self.again = lambda x, layer=self.last: layer(x)

    def forward(self, x):
        return self.again(self.last(self.first(x))) + self.seen


def test_a_hook_or_a_lambda_that_holds_the_module_acts_on_the_copy():
    assert_trains_as_in_torch(Tapped, TASK)

    net, x = Tapped(), torch.ones(2, 3)
    model = topology.from_torch(TASK.loss, net, TASK.inputs)
    pool = parameters.create(model)
    pool["last.weight"] = np.zeros((3, 3), np.float32)
    expected = net.last.bias + net.first(x)
    seen = net.seen
    torch.testing.assert_close(model.trained(pool)(x), expected)
    assert net.seen is seen


def test_two_parameters_in_the_same_memory_are_refused():
    net = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 3))
    net[1].weight = nn.Parameter(net[0].weight.t())
    with pytest.raises(ArgumentError, match=r"'0.weight' and '1.weight' .* same memory"):
        topology.from_torch(TASK.loss, net, TASK.inputs)
    assert len(topology.from_torch(TASK.loss, copy.deepcopy(net), TASK.inputs).initial_values) == 4
