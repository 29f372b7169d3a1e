"""What a module does besides calling layers: stopping gradients, writing in place, branching."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from oarlock import ArgumentError, ConfigError, infer, parameters, topology
from oarlock.topology.functions.aten import registry
from tests.topology.functions.pytorch.comparing import assert_trains_as_in_torch, train
from tests.topology.functions.pytorch.tasks import Classify

pytestmark = pytest.mark.slow

TASK = Classify(3)


class Around(nn.Module):
    """`body(self, x)` between two layers."""

    def __init__(self, body):
        super().__init__()
        self.first, self.last, self.body = nn.Linear(3, 3), nn.Linear(3, 3), body
        self.teacher = nn.Linear(3, 3).requires_grad_(False)
        self.register_buffer("total", torch.zeros(3))
        self.register_buffer("unsaved", torch.ones(3), persistent=False)
        self.register_buffer("banned", torch.tensor([0, -torch.inf, 0]))
        self.listed = [self.first.weight]
        self.plain = torch.tensor([1.0, 2, 3])

    def forward(self, x):
        return self.last(self.body(self, self.first(x)))


class Reversed(torch.autograd.Function):
    """Its backward is not the derivative of its forward, nor linear."""

    @staticmethod
    def forward(context, x, scale):
        context.save_for_backward(x)
        context.scale = scale
        return x.round()

    @staticmethod
    def backward(context, gradient):
        return -context.scale * gradient.clamp(-0.02, 0.02) * context.saved_tensors[0], None


def no_grad(net, x):
    with torch.no_grad():
        scale, view = net.first(x).exp(), x[:, :1]
        with torch.enable_grad():
            followed = x.sin()
    return x * scale + view + followed


def detached_then_written(net, x):
    y = (x * 2).detach()
    y += x.cos()
    return y


def hidden_write(net, x):
    y = x * 2
    with torch.no_grad():
        y[:, 0] = 1
    return y * y


def clamped_weight(net, x):
    net.last.weight.data.clamp_(-0.3, 0.3)
    return x


def moving_teacher(net, x):
    if net.training:
        with torch.no_grad():
            net.teacher.weight.lerp_(net.first.weight, 0.5)
    return net.teacher(x)


def buffers(net, x):
    if net.training:
        net.total = 0.5 * net.total + x.mean(0).detach()
        net.unsaved.add_(1)
    return x * net.unsaved * net.plain + net.total + (x + net.banned).softmax(1)


def caching(net, x):
    if getattr(net, "cache", None) is None:
        net.cache = torch.arange(3).to(x)
    return x + net.cache


def autocast(net, x):
    with torch.autocast("cpu", torch.bfloat16):
        rounded = net.teacher(x.detach().round())
    return x + rounded.float().round(decimals=1)


BODIES = {
    "detach": lambda net, x: x * x.detach() + x.data[:, :1].exp(),
    "a weight in a list": lambda net, x: x @ net.listed[0],
    "no_grad": no_grad,
    "a write to a detached tensor": detached_then_written,
    "a write that autograd does not see": hidden_write,
    "a write to a trained weight": clamped_weight,
    "a write to a frozen weight": moving_teacher,
    "buffers": buffers,
    "a cache": caching,
    "autocast": autocast,
    "autograd.Function": lambda net, x: Reversed.apply(3 * x, 2.0) + x,
    "checkpoint": lambda net, x: checkpoint(
        net.first, checkpoint(torch.sin, x, use_reentrant=True), use_reentrant=False
    ),
    "cond": lambda net, x: torch.cond(x.sum() > 0, lambda x: x * x.detach(), torch.cos, [x]),
    "item": lambda net, x: x * x.max().item(),
    "sizes": lambda net, x: x * (x.shape[0] // 2) / x.shape[0] ** 0.5,
    "a branch on the batch size": lambda net, x: x.sin() if x.shape[0] > 3 else x.cos(),
    "strides": lambda net, x: x.t().contiguous().t().as_strided(x.shape, (3, 1)),
}


@pytest.mark.filterwarnings(
    "ignore:The .grad attribute", "ignore:None of the inputs have requires_grad"
)
@pytest.mark.parametrize("name", BODIES)
def test_it_trains_as_in_torch(name):
    assert_trains_as_in_torch(lambda: Around(BODIES[name]), TASK)


def test_a_batch_of_one_is_not_run_on_the_graph_of_larger_ones():
    def body(net, x):
        return x * x.squeeze().ndim

    assert_trains_as_in_torch(lambda: Around(body), TASK, count=9)


@pytest.mark.filterwarnings("ignore:`torch.nn.utils.weight_norm` is deprecated")
@pytest.mark.parametrize(
    "wrap", [nn.utils.parametrizations.spectral_norm, nn.utils.weight_norm, nn.utils.spectral_norm]
)
def test_a_computed_weight_trains_as_in_torch(wrap):
    assert_trains_as_in_torch(lambda: nn.Sequential(wrap(nn.Linear(3, 3))), TASK)


def made(body):
    return topology.from_torch(TASK.loss, Around(body), TASK.inputs, predict=TASK.predict)


def counting(net, x):
    net.steps = getattr(net, "steps", 0) + 1
    return x * net.steps


def remembering(net, x):
    before = getattr(net, "hidden", None)
    net.hidden = x.detach()
    return x if before is None else x + before


def hooked(net, x):
    x.register_hook(torch.neg)
    return x


OUTSIDE = nn.Linear(3, 3)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (lambda net, x: x if x.sum() > 0 else -x, r"decide a branch.*x\.sum\(\) > 0"),
        (lambda net, x: x + x[x > 0].sum(), "shape .*depends on"),
        (lambda net, x: x * np.random.rand(), "random numbers from NumPy"),
        (lambda net, x: OUTSIDE(x), "would not be trained"),
        (lambda net, x: x * torch.equal(x, -x), "decide a branch"),
        (hooked, "backward hook"),
        (counting, "keeps 'steps'"),
        (remembering, "keeps 'hidden'"),
    ],
)
def test_what_a_graph_cannot_hold_is_refused(body, cause):
    with pytest.raises(ConfigError, match=cause):
        made(body)


def test_a_failed_assertion_gives_no_number():
    def body(net, x):
        torch._assert_async((x.abs() < 100).all(), "too large")
        return x

    model = made(body)
    pool = parameters.create(model)
    assert np.isfinite(infer(model, pool, [([1, 1, 1], 0)] * 2)).all()
    assert np.isnan(infer(model, pool, [([1e5, 0, 0], 0)] * 2)).all()


@torch.library.custom_op("tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


cube.register_fake(torch.empty_like)


class Cube(nn.Module):
    def forward(self, x):
        return cube(x)


def test_a_missing_operator_is_named_with_its_module_and_can_be_registered(monkeypatch):
    monkeypatch.setattr(registry, "OPERATORS", dict(registry.OPERATORS))
    monkeypatch.setattr(registry, "KEPT_WHOLE", set(registry.KEPT_WHOLE))
    net = nn.Sequential(nn.Linear(3, 3), nn.Sequential(Cube()))
    with pytest.raises(ConfigError, match=r"'1\.0' \(Cube\) uses tests\.cube\.default"):
        topology.from_torch(TASK.loss, net, TASK.inputs)
    with pytest.raises(ArgumentError, match="overload"):
        topology.torch_operator(torch.ops.tests.cube)

    topology.torch_operator(torch.ops.tests.cube.default)(lambda x: x**3)
    samples = [TASK.sample(np.random.default_rng(seed)) for seed in range(4)]
    _, (cost,) = train(topology.from_torch(TASK.loss, net, TASK.inputs), samples)
    assert cost == pytest.approx(TASK.torch_loss(net, samples).item(), rel=1e-5)
