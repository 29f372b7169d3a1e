"""A module in a loss, in the pool, and under the trainer's options."""

import copy
import dataclasses
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import peft
import pytest
import torch
from torch import nn

from oarlock import ArgumentError, ConfigError, infer, parameters, topology
from oarlock.topology.functions.pytorch import programs
from oarlock.trainer import Objective, SGDTrainer, events
from tests.topology.functions.pytorch.comparing import (
    CLOSE,
    RATE,
    assert_trains_as_in_torch,
    samples_of,
    torch_loop,
    train,
)
from tests.topology.functions.pytorch.tasks import Classify, ClassifyUnpadded

pytestmark = pytest.mark.slow

TASK = Classify(3)
SAMPLES = samples_of(TASK, 12)


@dataclasses.dataclass
class Output:
    logits: torch.Tensor
    more: tuple


class Net(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.body = nn.Sequential(
            nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Dropout(dropout)
        )
        self.head, self.twin = nn.Linear(3, 3), nn.Linear(3, 3)
        self.twin.weight = self.head.weight
        self.scale = 2

    def forward(self, x, *, shift=None):
        hidden = self.body(x if shift is None else x + shift["by"])
        return Output(self.twin(self.head(hidden)), ({"hidden": hidden}, None, "text"))

    def size(self, power):
        return self.head.bias.abs().pow(power).sum()


def model_of(net, loss=TASK.loss):
    return topology.from_torch(loss, net, TASK.inputs, predict=TASK.predict)


def assert_holds(model, pool, reference):
    torch.testing.assert_close(model.trained(pool).state_dict(), reference.state_dict(), **CLOSE)


class Elaborate(Classify):
    """The same lines run on the module and on its stand-in."""

    def penalty(self, net, x):
        hidden = net(x=x, shift={"by": x * x}).more[0]["hidden"]
        weights = sum((each**2).sum() for name, each in net.named_parameters() if "weight" in name)
        parts = net.body[0](hidden).mean() + net.body[:2](x)[0, 0] + len(net.body)
        return 0.1 * (weights + parts + net.size(net.scale) + net.twin.bias.sum())

    def loss(self, net, batch):
        return super().loss(net, batch) + self.penalty(net, batch["x"])

    def torch_loss(self, net, samples):
        x = torch.tensor(np.stack([x for x, _ in samples]))
        return super().torch_loss(net, samples) + self.penalty(net, x)


def test_a_loss_uses_submodules_methods_and_parameters_and_calls_again():
    model, pool = assert_trains_as_in_torch(Net, Elaborate(3))
    tuned = model.trained(pool)
    assert set(tuned.state_dict()) - set(pool) == {"twin.weight"}
    assert tuned.twin.weight is tuned.head.weight
    assert tuned.body[1].num_batches_tracked == 9


@pytest.mark.parametrize("start", [0, torch.zeros(())])
def test_a_loss_and_later_calls_read_what_a_call_has_left_in_an_attribute(start):
    class Variational(nn.Linear):
        def __init__(self):
            super().__init__(3, 3)
            self.kl = start

        def forward(self, x):
            self.kl = super().forward(x).square().mean()
            return super().forward(x)

        def doubled(self):
            return 2 * self.kl

    class Regularized(Classify):
        def loss(self, net, batch):
            return super().loss(net, batch) + net.kl + net.doubled()

        def torch_loss(self, net, samples):
            return super().torch_loss(net, samples) + net.kl + net.doubled()

    assert_trains_as_in_torch(Variational, Regularized(3))


def test_a_loss_may_compare_a_lora_model_with_its_base():
    class Anchored(Classify):
        def drift(self, net, x):
            with net.disable_adapter():
                base = net(x)
            return ((net(x) - base) ** 2).mean()

        def loss(self, net, batch):
            return super().loss(net, batch) + self.drift(net, batch["x"])

        def torch_loss(self, net, samples):
            x = torch.tensor(np.stack([x for x, _ in samples]))
            return self.drift(net, x) + super().torch_loss(net, samples)

    def build():
        config = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)
        return peft.get_peft_model(nn.Sequential(nn.Linear(3, 3)), config)

    assert_trains_as_in_torch(build, Anchored(3))


def test_what_requires_no_gradient_is_not_trained_but_its_statistics_move():
    def build():
        net = Net()
        net.body.requires_grad_(False)
        return net

    model, pool = assert_trains_as_in_torch(build, TASK)
    assert not model.trained(pool).body[0].weight.requires_grad


@pytest.mark.parametrize("option", [{"freeze": "body.*"}, {"only": ["twin.*", "head.bias"]}])
def test_a_frozen_part_uses_and_keeps_its_statistics(option):
    net = Net()
    model = model_of(net)
    pool, _ = train(model, SAMPLES, **option)
    net.body.requires_grad_(False).eval().train = lambda mode: None
    torch_loop(net, TASK, SAMPLES)
    assert_holds(model, pool, net)


def test_a_loss_may_put_a_part_in_evaluation_mode():
    def loss(net, batch):
        net.body.eval()
        return TASK.loss(net, batch)

    net = Net(dropout=0.5)
    model = model_of(net, loss)
    pool, _ = train(model, SAMPLES)
    net.body.eval().train = lambda mode: None
    torch_loop(net, TASK, SAMPLES)
    assert_holds(model, pool, net)


def test_dropout_follows_the_seed_and_resumes_exactly(tmp_path):
    class Killed(Exception):
        pass

    def kill(event):
        if isinstance(event, events.BeginPass) and event.pass_id == 1:
            raise Killed

    def run(seed, **options):
        pool = parameters.create(model)
        trainer = SGDTrainer(optax.adam(0.01), seed=seed)
        trainer.train(SAMPLES, model, pool, 2, batch_size=4, **options)
        return pool

    model = model_of(Net(dropout=0.5).eval())
    with pytest.raises(Killed):
        run(1, checkpoint=tmp_path, event_handler=kill)
    resumed, whole = run(1, checkpoint=tmp_path), run(1)
    np.testing.assert_equal(dict(resumed), dict(whole))
    assert not np.array_equal(run(2)["head.weight"], whole["head.weight"])


def test_each_call_and_each_layer_drops_other_units():
    def loss(net, batch):
        ones = jnp.ones((len(batch["x"]), 4000))
        first, second = net[1:](ones), net[1](ones)
        kept = {"kept": (first > 0).mean(1), "both": ((first > 0) & (second > 0)).mean(1)}
        return net[0](batch["x"])[:, 0], kept | {"inner": (net[3](ones) > 0).mean(1)}

    inner = nn.Sequential(nn.Dropout(0.5), nn.Dropout(0.5))
    net = nn.Sequential(nn.Linear(3, 1), nn.Dropout(0.5), nn.Identity(), inner)
    model, seen = topology.from_torch(loss, net, TASK.inputs), []
    SGDTrainer(optax.sgd(0)).train(
        SAMPLES, model, parameters.create(model), event_handler=seen.append
    )
    (end,) = [each for each in seen if isinstance(each, events.EndPass)]
    assert dict(end.metrics) == pytest.approx(
        {"kept": 1 / 8, "both": 1 / 16, "inner": 1 / 4}, abs=0.01
    )


def test_accumulating_equals_a_larger_batch():
    net = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    model = model_of(net)
    pool, _ = train(model, SAMPLES, batch_size=2, accumulate=2)
    torch_loop(net, TASK, SAMPLES)
    assert_holds(model, pool, net)


def test_averages_and_bfloat16_products_stay_near_the_plain_run():
    net = Net()
    model = model_of(net)
    pool, costs = train(model, SAMPLES, precision="bfloat16", ema=0.5)
    expected = torch_loop(net, TASK, SAMPLES)
    assert 1e-6 < np.abs(np.subtract(costs, expected)).max() < 0.02
    np.testing.assert_allclose(pool["head.weight"], net.head.weight.detach(), atol=0.01)


def test_each_objective_trains_its_part():
    def size(net, batch):
        return jnp.square(net.body[0](batch["x"])).sum(axis=1)

    net = Net()
    model = topology.from_torch({"fit": TASK.loss, "size": size}, net, TASK.inputs)
    pool = parameters.create(model)
    rules = [Objective("size", optax.sgd(RATE), only="body.0.*"), Objective("fit", optax.sgd(0))]
    SGDTrainer(rules).train(SAMPLES[:4], model, pool)
    layer = net.body[0]
    layer(torch.tensor(np.stack([x for x, _ in SAMPLES[:4]]))).square().sum(1).mean().backward()
    expected = (layer.weight - RATE * layer.weight.grad).detach()
    np.testing.assert_allclose(pool["body.0.weight"], expected, **CLOSE)


def test_one_export_a_mode_serves_all_batch_sizes_and_lengths(monkeypatch):
    class Bag(nn.Embedding):
        def forward(self, ids, lengths):
            is_real = torch.arange(ids.shape[1]) < lengths[:, None]
            return (super().forward(ids) * is_real[..., None]).sum(1)

    exports, export = [], programs.export
    monkeypatch.setattr(programs, "export", lambda *a: exports.append(a) or export(*a))
    task = ClassifyUnpadded()
    model = topology.from_torch(task.loss, Bag(40, 3), task.inputs, predict=task.predict)
    pool, _ = train(model, [([1] * length, 0) for length in (3, 5, 20, 9, 40, 2, 70, 4)], 3)
    infer(model, pool, [([1] * 300, 0)] * 5)
    assert len(exports) == 2


def test_weights_are_no_constants_of_the_step():
    class Table(nn.Linear):
        def forward(self, x):
            return super().forward(x) + self.table[0, :3] + self.plain[0, :3]

    net = Table(3, 3)
    net.register_buffer("table", torch.ones(2000, 1000), persistent=False)
    net.plain = torch.ones(2000, 1000)
    model = model_of(net)
    (code, _) = model._code.values()
    assert not [
        each for each in code.function.probe(code.pin.inputs).traced.consts if each.size > 9
    ]
    assert set(parameters.create(model)) == {"weight", "bias", "table", "plain"}


def test_a_frozen_weight_is_held_once_in_its_dtype_and_no_write_reaches_another_holder():
    def loss(net, batch):
        return TASK.loss(net, batch | {"x": batch["x"].astype(jnp.bfloat16)})

    net = nn.Sequential(nn.Linear(3, 64).requires_grad_(False), nn.Linear(64, 3)).bfloat16()
    start = copy.deepcopy(net)
    model = topology.from_torch(loss, net, TASK.inputs)
    pool, _ = train(model, SAMPLES)
    tuned = model.trained(pool)

    (held,) = pool._store.get(["0.weight"]).values()
    assert (held.dtype, pool["1.weight"].dtype) == (jnp.bfloat16, np.float32)
    assert {each.dtype for each in tuned.parameters()} == {torch.bfloat16}
    if jax.default_backend() == "cpu":
        assert held.unsafe_buffer_pointer() == net[0].weight.const_data_ptr()
    assert tuned[0].weight.const_data_ptr() == net[0].weight.const_data_ptr()
    torch.testing.assert_close(net.state_dict(), start.state_dict(), rtol=0, atol=0)
    with torch.no_grad():
        for each in [*net.parameters(), *tuned.parameters()]:
            each.zero_()
    assert torch.equal(model.trained(pool)[0].weight, start[0].weight)
    assert torch.equal(model.trained(parameters.create(model))[1].weight, start[1].weight)


@pytest.mark.optimized
def test_the_step_holds_no_wider_copy_of_a_half_precision_base():
    def loss(net, batch):
        return net(jnp.tile(batch["x"][:, :1], 512).astype(jnp.bfloat16) * net[0].bias).sum(axis=1)

    net = nn.Sequential(*(nn.Linear(512, 512) for _ in range(8))).bfloat16()
    model = topology.from_torch(loss, net, TASK.inputs)
    weights, x = model.initial_values, np.float32([[1, 0, 0], [2, 0, 0]])

    def cost(trained, frozen):
        function = model._code["cost"].function
        return function(True, frozen | trained, {"x": x}, jax.random.key(0), 1).output.sum()

    first = {name: weights[name] for name in ("0.weight", "0.bias")}
    step = jax.jit(jax.grad(cost)).lower(first, weights).compile()
    assert step.memory_analysis().temp_size_in_bytes < sum(w.nbytes for w in weights.values())
    net(torch.tensor(x[:, :1]).bfloat16() * net[0].bias).sum().backward()
    for name, ours in step(first, weights).items():
        theirs = net.get_parameter(name).grad.float()
        np.testing.assert_allclose(np.float32(ours), theirs, atol=0.02 * theirs.abs().max().item())


DEVICES = """
import jax
jax.config.update("jax_num_cpu_devices", 2)
from tests.topology.functions.pytorch.test_modules import *
net = Net()
model = model_of(net)
pool, _ = train(model, SAMPLES[:11], devices=2, shard_weights=True)
torch_loop(net, TASK, SAMPLES[:11])
assert_holds(model, pool, net)
"""


def test_devices_and_a_batch_that_they_cannot_share_evenly_change_no_statistic(pytestconfig):
    subprocess.run([sys.executable, "-c", DEVICES], cwd=pytestconfig.rootpath, check=True)


def test_a_write_through_an_earlier_numpy_view_does_not_reach_the_pool():
    net = nn.Linear(3, 3)
    view = net.weight.detach().numpy()
    pool, start = parameters.create(model_of(net)), view.copy()
    view[:] = 0
    np.testing.assert_array_equal(pool["weight"], start)


def test_a_loss_cannot_change_the_module():
    with pytest.raises(ConfigError, match="cannot set scale"):
        model_of(Net(), lambda net, batch: setattr(net, "scale", 3))


def test_a_module_that_cannot_be_copied_or_followed_is_refused():
    hooked = nn.Sequential(nn.Linear(3, 3))
    hooked[0].register_full_backward_hook(print)
    for net, cause in [
        (nn.LazyLinear(3), "no values yet"),
        (nn.Linear(3, 3, device="meta"), "no values yet"),
        (hooked, "'0' has a backward hook"),
        (nn.Linear, "torch.nn.Module"),
    ]:
        with pytest.raises(ArgumentError, match=cause):
            model_of(net)


AROUND = {
    "vmap": lambda net, x: jax.vmap(lambda row: net(row[None])[0])(x),
    "scan": lambda net, x: jax.lax.scan(lambda h, _: (net(h), None), x, length=2)[0],
    "checkpoint": lambda net, x: jax.checkpoint(lambda each: net(each))(x),
}


@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize("around", AROUND)
def test_dropout_is_refused_where_jax_would_repeat_its_mask(around, dropout):
    def fit():
        net = nn.Sequential(nn.Linear(3, 3), nn.Dropout(dropout))
        model = topology.from_torch(
            lambda net, batch: AROUND[around](net, batch["x"]).sum(axis=1) ** 2,
            net,
            {"x": topology.data_type.array(3)},
        )
        pool = parameters.create(model)
        SGDTrainer(optax.sgd(0.1)).train(list(np.eye(3)), model, pool)
        return not np.array_equal(pool["0.weight"], net[0].weight.detach())

    if dropout and around != "checkpoint":
        with pytest.raises(ConfigError, match="inside jax.vmap or a loop"):
            fit()
    else:
        assert fit()
