"""Padding changes no result: a model is right by default, or is refused."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

from oarlock import ArgumentError, ConfigError, DataError, infer, parameters, topology
from oarlock.trainer.data.feeder import Feeder
from oarlock.trainer.runtime.model import model_for
from tests.topology.functions.pytorch.architectures import BERT, GPT2, LLAMA, Recurrent, Text, small
from tests.topology.functions.pytorch.comparing import assert_trains_as_in_torch
from tests.topology.functions.pytorch.tasks import ClassifyText, ClassifyUnpadded, NextToken

pytestmark = pytest.mark.slow

TASK = ClassifyUnpadded()


class Reading(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.embedding, self.read = nn.Embedding(40, 3), read
        self.cell, self.norm = nn.LSTM(3, 3, batch_first=True), nn.BatchNorm1d(3)
        self.dropout, self.positions = nn.Dropout(0.5), nn.Parameter(torch.randn(20, 3))

    def forward(self, ids, lengths):
        last = torch.arange(ids.shape[0]), lengths - 1
        return self.read(self, self.embedding(ids), last)


@pytest.mark.parametrize(
    "read",
    [
        lambda net, x, last: net.cell(x)[1][0][0],
        lambda net, x, last: net.dropout(x).mean(1),
        lambda net, x, last: net.norm(x.mT).mT[last],
    ],
    ids=["an LSTM's final state", "a mean", "batch norm"],
)
def test_a_module_that_reads_padding_is_refused(read):
    with pytest.raises(ConfigError, match="depends on padding"):
        topology.from_torch(TASK.loss, Reading(read), TASK.inputs)


def test_a_batch_is_padded_to_one_of_four_lengths_in_each_doubling():
    model = topology.from_torch(TASK.loss, Reading(lambda net, x, last: x[last]), TASK.inputs)
    graph = model_for(model, None).graph
    samples = [([1] * length, 0) for longest in range(1, 129) for length in (1, longest)]
    batches = Feeder(graph, graph.inputs, 2, None).batches(samples, "a test")
    levels = [each.arrays[0].levels[0] for each in batches]
    assert all(each.longest >= each.lengths.max() for each in levels)
    lengths = 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128
    assert {(each.longest, each.capacity) for each in levels} == {(n, 2 * n) for n in lengths}


def test_dropout_is_not_taken_for_a_dependence_on_padding():
    net = Reading(lambda net, x, last: net.dropout(x + torch.randn_like(x))[last])
    assert topology.from_torch(TASK.loss, net, TASK.inputs).config.output_layer_names == ["cost"]


def test_a_prediction_that_reads_padding_is_refused():
    def predict(net, batch):
        return net.embedding(batch["x"].values).mean(axis=1)

    with pytest.raises(ConfigError, match="'predict' depends on padding"):
        topology.from_torch(
            TASK.loss, Reading(lambda net, x, last: x[last]), TASK.inputs, predict=predict
        )


def test_no_batch_is_padded_beyond_max_length_and_a_longer_sample_is_refused():
    def build():
        return Reading(lambda net, x, last: net.cell(x + net.positions[: x.shape[1]])[0][last])

    model, pool = assert_trains_as_in_torch(build, TASK, max_length=20)
    with pytest.raises(DataError, match=r"21 steps.*at most 20"):
        infer(model, pool, [([3] * 21, 0)])
    with pytest.raises(ArgumentError, match="'label', which is no sequence"):
        topology.from_torch(TASK.loss, build(), TASK.inputs, max_length={"label": 3})


@pytest.mark.parametrize("most", [5, 20])
def test_a_prediction_for_each_step_has_no_padding_under_any_max_length(most):
    def predict(net, batch):
        return net(batch["x"].values)

    def loss(net, batch):
        return topology.weighted(predict(net, batch).sum(axis=2), batch["x"].mask)

    net, rows = nn.Embedding(40, 3), [[4, 5], [6] * most]
    model = topology.from_torch(loss, net, TASK.inputs, predict=predict, max_length=most)
    found = infer(model, parameters.create(model), [(ids, 0) for ids in rows])
    for ours, ids in zip(found, rows, strict=True):
        np.testing.assert_array_equal(ours, net.weight[ids].detach())


@pytest.mark.parametrize("cell", [nn.GRU, nn.RNN])
def test_packed_sequences_give_what_each_sample_gives_alone(cell):
    assert_trains_as_in_torch(lambda: Recurrent(cell), TASK)


def test_ids_that_come_with_no_mask_get_it():
    class Unmasked(ClassifyText):
        def predict(self, net, batch):
            return net(batch["x"].values).logits

    assert_trains_as_in_torch(lambda: BERT(max_position_embeddings=20), Unmasked())


def test_ids_whose_mask_is_unknown_are_refused():
    class Derived(ClassifyText):
        def predict(self, net, batch):
            return net(jnp.minimum(batch["x"].values, 39)).logits

    task = Derived()
    for net in (BERT(initializer_range=0.02), GPT2()):
        with pytest.raises(ConfigError, match="depends on padding"):
            topology.from_torch(task.loss, net, task.inputs)


def test_barts_choice_of_end_tokens_is_refused():
    task = ClassifyText()
    with pytest.raises(ConfigError, match="depends on|decide a branch or a shape") as caught:
        topology.from_torch(task.loss, small(Text, "bart")(), task.inputs)
    assert "padding" not in str(caught.value)


def test_labels_that_are_padded_with_zeros_are_refused():
    def loss(net, batch):
        ids, mask = batch["ids"]
        return topology.weighted(net(ids, mask, labels=ids + 0).loss, np.ones(()))

    with pytest.raises(ConfigError, match="depends on padding"):
        topology.from_torch(loss, LLAMA(), NextToken().inputs)
