"""PyTorch modules in ONNX Runtime, against PyTorch itself."""

import numpy as np
import onnx
import pytest

from oarlock import parameters, topology
from oarlock.compat.onnx import export
from tests.compat.onnx.runtime import run_file, session_of

pytestmark = pytest.mark.slow

NAMES = "bert", "roberta", "gpt2", "llama", "vit", "resnet", "lstm"


@pytest.mark.parametrize("name", NAMES)
def test_a_module_gives_what_it_does_in_pytorch(name, tmp_path):
    torch = pytest.importorskip("torch")
    from tests.topology.functions.pytorch.architectures import ARCHITECTURES

    torch.manual_seed(0)
    build, task = ARCHITECTURES[name]
    net, path, random = build(), tmp_path / "model.onnx", np.random.default_rng(0)
    model = topology.from_torch(task.loss, net, task.inputs, predict=task.predict)
    export(model, pool := parameters.create(model), path)
    stored = [each.name for each in onnx.load(path).graph.initializer]
    assert {each for each in pool if pool[each].size > 16 and pool[each].dtype.kind == "f"} <= {
        *stored
    }

    session = session_of(path)
    for lengths, spare in (([1], 0), ([6], 3), ([3, 40, 1, 16, 9], 1)):
        samples = [task.sample(random) for _ in lengths]
        samples = [
            tuple(np.resize(e, n).tolist() if isinstance(e, list) else e for e in sample)
            for sample, n in zip(samples, lengths, strict=True)
        ]
        fields = dict(zip(task.inputs, map(list, zip(*samples, strict=True)), strict=True))
        with torch.no_grad():
            wanted = task.torch_predict(net.eval(), samples)
        for own, each in zip(run_file(session, fields, spare)["prediction"], wanted, strict=True):
            np.testing.assert_allclose(own, each.numpy(), 1e-4, 1e-5)
