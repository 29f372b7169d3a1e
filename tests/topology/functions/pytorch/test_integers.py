"""An int64 that 32 bits cannot hold never gives another number than torch's."""

from unittest import mock

import jax
import numpy as np
import pytest
import torch
from torch import nn

from oarlock import ConfigError, infer, parameters, topology
from oarlock.topology.functions.pytorch import overflow
from tests.topology.functions.pytorch.tasks import Classify

pytestmark = pytest.mark.slow

TASK = Classify(1)


class Hashed(nn.Embedding):
    def __init__(self, mix, salt=0):
        super().__init__(7, 3)
        self.mix = mix
        self.register_buffer("salt", torch.tensor([salt]), persistent=False)

    def forward(self, x):
        return super().forward(self.mix(self, x[:, 0]) % 7)


def predicted(net, value):
    model = topology.from_torch(TASK.loss, net, TASK.inputs, predict=TASK.predict)
    return infer(model, parameters.create(model), [([value], 0)] * 2)[0]


def assert_as_in_torch(net, value):
    expected = net(torch.tensor([[float(value)]]))[0].detach()
    np.testing.assert_array_equal(predicted(net, value), expected)


@pytest.mark.parametrize(
    "net",
    [
        Hashed(lambda net, x: x.long() + net.salt, 2**40),
        Hashed(lambda _, x: x.long() + torch.tensor([2**40])),
    ],
)
def test_a_constant_tensor_that_does_not_fit_is_refused(net):
    with pytest.raises(ConfigError, match=r"1099511627776 needs 64 bits.*JAX_ENABLE_X64"):
        predicted(net, 1)


def test_the_largest_int64_still_means_no_limit():
    assert_as_in_torch(Hashed(lambda _, x: x.long().minimum(torch.tensor([2**63 - 1]))), 5)


@pytest.mark.parametrize(
    "mix",
    [
        lambda _, x: x.long() * 1000003,
        lambda _, x: x.long() ** 3,
        lambda _, x: x.long() << 20,
        lambda _, x: (x * 2**20).long(),
        lambda _, x: x.long().abs() + (2**31 - 5000),
        lambda _, x: x.long() - (2**31 - 4999),
        lambda _, x: (x.long() * 2**18).expand(4, -1).sum(0),
        lambda _, x: (x.long() * 2**18).expand(4, -1).cumsum(0)[3],
        lambda _, x: x.long().expand(3, -1).prod(0),
        lambda _, x: (x.long()[:, None, None] @ (x.long() * 1000)[:, None, None])[:, 0, 0],
        lambda _, x: (y := x.long() * 2**18).scatter_add(0, torch.arange(x.shape[0]), y),
        lambda _, x: ((x < -2000).expand(4, -1) * 2**30).sum(0),
    ],
    ids=[
        "product",
        "power",
        "shift",
        "conversion",
        "add",
        "subtract",
        "sum",
        "cumsum",
        "prod",
        "matmul",
        "scatter",
        "mask",
    ],
)
def test_a_result_that_does_not_fit_gives_no_number(mix):
    net = Hashed(mix)
    model = topology.from_torch(TASK.loss, net, TASK.inputs, predict=TASK.predict)
    pool = parameters.create(model)
    expected = net(torch.tensor([[1000.0], [-1000]])).detach()
    np.testing.assert_array_equal(infer(model, pool, [([1000], 0), ([-1000], 0)]), expected)
    assert np.isnan(infer(model, pool, [([1], 0), ([-5000], 0)])[1]).all()


def test_positions_and_counts_of_a_mask_need_no_check():
    def positions(_, x):
        return (x > 0).long().cumsum(0) * 3 - 1 + torch.arange(x.shape[0])

    with mock.patch.object(overflow, "_real", side_effect=AssertionError):
        assert_as_in_torch(Hashed(positions), 5000)


def test_under_x64_all_fits():
    with jax.enable_x64(True):
        assert_as_in_torch(Hashed(lambda net, x: x.long() * 1000003 + net.salt, 2**40), 5000)
