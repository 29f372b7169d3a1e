"""PyTorch modules in ONNX Runtime, against PyTorch itself."""

import numpy as np
import onnx
import pytest

from oarlock import ConfigError, parameters, topology
from oarlock.compat.onnx import export
from oarlock.topology import data_type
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


def test_a_branch_on_the_length_bounds_the_file(tmp_path):
    torch = pytest.importorskip("torch")

    class Windowed(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x if x.shape[1] <= 100 else -x)

    def predict(net, batch):
        return net(batch["x"].values)

    net, path, inputs = Windowed(2, 2), tmp_path / "model.onnx", {"x": data_type.array((None, 2))}
    model = topology.from_torch(lambda *e: predict(*e)[:, 0, 0], net, inputs, predict=predict)
    with pytest.raises(ConfigError, match=r"inputs larger than .*100.*give a max_length"):
        export(model, parameters.create(model), path)
    export(model, parameters.create(model), path, max_length=100)
    (found,) = run_file(path, {"x": [np.ones((100, 2))]})["prediction"]
    np.testing.assert_allclose(found, net(torch.ones(1, 100, 2))[0].detach().numpy(), 1e-5)
    with pytest.raises(Exception, match="x must have at most 100 steps"):
        run_file(path, {"x": [np.ones((101, 2))]})
