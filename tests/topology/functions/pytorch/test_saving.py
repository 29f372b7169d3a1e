"""What comes back is a plain module of its library."""

import tracemalloc

import peft
import pytest
import torch
import transformers
from safetensors import safe_open

from oarlock import topology
from tests.topology.functions.pytorch.architectures import GPT2, with_lora
from tests.topology.functions.pytorch.comparing import samples_of, train
from tests.topology.functions.pytorch.tasks import Classify, ClassifyText

pytestmark = pytest.mark.slow


def test_adapters_are_saved_alone_and_a_merged_model_loads_in_transformers(tmp_path):
    task, auto = ClassifyText(), transformers.AutoModelForSequenceClassification
    GPT2(resid_pdrop=0.1).save_pretrained(tmp_path / "base")
    net = with_lora(
        lambda: auto.from_pretrained(tmp_path / "base"), task_type="SEQ_CLS", fan_in_fan_out=True
    )()
    settings, modes = net.config.to_dict(), [each.training for each in net.modules()]

    def loss(net, batch):
        assert net.config.to_dict() == settings
        return task.loss(net, batch)

    model = topology.from_torch(loss, net, task.inputs)
    samples = samples_of(task, 4)
    tuned = model.trained(train(model, samples)[0]).eval()
    assert net.config.to_dict() == tuned.config.to_dict() == settings
    assert [each.training for each in net.modules()] == modes
    moved = [k for k, each in tuned.named_parameters() if not each.equal(net.get_parameter(k))]
    assert moved == [name for name, each in net.named_parameters() if each.requires_grad]

    expected = task.torch_predict(tuned, samples)
    tuned.save_pretrained(tmp_path / "adapters")
    with safe_open(tmp_path / "adapters" / "adapter_model.safetensors", "pt") as saved:
        assert len(saved.keys()) == len(moved) == 3
    tuned.merge_and_unload().save_pretrained(tmp_path / "merged")
    adapted = peft.PeftModel.from_pretrained(
        auto.from_pretrained(tmp_path / "base"), tmp_path / "adapters"
    )
    for loaded in (adapted, auto.from_pretrained(tmp_path / "merged")):
        torch.testing.assert_close(task.torch_predict(loaded, samples), expected)


def test_giving_the_module_back_copies_no_frozen_weight():
    task = Classify(2048)
    net = torch.nn.Sequential(torch.nn.Linear(2048, 2048), torch.nn.Linear(2048, 3))
    net[0].requires_grad_(False)
    model = topology.from_torch(task.loss, net, task.inputs)
    pool = train(model, samples_of(task, 4))[0]
    tracemalloc.start()
    try:
        tuned, peak = model.trained(pool), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < net[0].weight.nbytes / 8
    assert tuned[0].weight.equal(net[0].weight)
    pool["0.weight"] += 1
    assert model.trained(pool)[0].weight.equal(net[0].weight + 1)
