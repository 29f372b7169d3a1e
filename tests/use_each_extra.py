"""Uses each feature that has an extra, from an installed oarlock, and prints that extra."""

# ruff: noqa: E402

import argparse
import sys
import traceback
from importlib.machinery import PathFinder
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("absent", nargs="*", help="modules to make impossible to import")
parser.add_argument("--only", nargs="+", help="the extras to use, by default all")
options = parser.parse_args()


class Hiding(PathFinder):
    """None in `sys.modules` would not do, since Arrow's compiled code takes that for the module."""

    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in options.absent else super().find_spec(name, path, target)


sys.meta_path[sys.meta_path.index(PathFinder)] = Hiding

import jax
import numpy as np
from google.protobuf import text_format

from oarlock import cli, parameters, readers, topology
from oarlock.compat import caffe
from oarlock.proto.caffe_pb2 import NetParameter
from oarlock.topology import data_type, layer
from oarlock.trainer import SGDTrainer, handlers, optimizer

POINTS = np.random.default_rng(0).normal(size=(32, 2)).astype(np.float32)
SLOPES = np.float32([[2], [-3]])
INPUTS = {"x": data_type.dense_vector(2), "y": data_type.dense_vector(1)}
LINE = topology.parse_network(
    layer.square_error_cost(
        layer.fc(layer.data("x", INPUTS["x"]), 1, name="line"), layer.data("y", INPUTS["y"])
    )
)
PICTURE = np.arange(6, dtype=np.uint8).reshape(2, 3) * 51


def fitted(model, rule=None, handler=None):
    pool, reader = parameters.create(model), readers.np_array(POINTS, POINTS @ SLOPES)
    SGDTrainer(rule or optimizer.Momentum(0.2)).train(reader, model, pool, 40, None, handler)
    return pool


def squares(model, batch):
    return ((model(batch["x"]) - batch["y"]) ** 2).sum(axis=1)


def use_flax():
    from flax import linen, nnx

    model = topology.from_nnx(squares, nnx.Linear(2, 1, rngs=nnx.Rngs(0)), INPUTS)
    np.testing.assert_allclose(model.trained(fitted(model)).kernel[...], SLOPES, atol=0.01)

    dense = linen.Dense(1)
    model = topology.from_linen(squares, dense, dense.init(jax.random.key(0), POINTS), INPUTS)
    np.testing.assert_allclose(model.trained(fitted(model))["params"]["kernel"], SLOPES, atol=0.01)


def use_equinox():
    import equinox

    linear = equinox.nn.Linear(2, 1, key=jax.random.key(0))
    model = topology.from_equinox(lambda net, batch: squares(jax.vmap(net), batch), linear, INPUTS)
    np.testing.assert_allclose(model.trained(fitted(model)).weight, SLOPES.T, atol=0.01)


def use_torch():
    import torch

    model = topology.from_torch(squares, torch.nn.Linear(2, 1), INPUTS)
    np.testing.assert_allclose(model.trained(fitted(model)).weight.detach(), SLOPES.T, atol=0.01)


def use_fsspec():
    fitted(LINE).save("memory://line.safetensors")
    found = parameters.load("memory://line.safetensors")["_line.w0"]
    np.testing.assert_allclose(found, SLOPES, atol=0.01)


def use_optax():
    import optax

    np.testing.assert_allclose(fitted(LINE, optax.sgd(0.2))["_line.w0"], SLOPES, atol=0.01)


def use_tensorboard():
    fitted(LINE, handler=handlers.TensorBoard("board"))
    (events,) = Path("board").glob("events.out.tfevents.*")
    assert events.read_bytes().count(b"batch/cost") == 40


def use_plot():
    fitted(LINE, handler=handlers.CSVLog("log.csv"))
    assert cli.main(["plot", "log.csv"]) == 0
    assert Path("log.png").read_bytes().startswith(b"\x89PNG")


def use_onnx():
    from onnx.reference import ReferenceEvaluator

    topology.save(LINE, "line.pbtxt")
    rows = [f"{a},{b},{y}" for a, b, y in np.hstack([POINTS, POINTS @ SLOPES])]
    Path("points.csv").write_text("\n".join(["a,b,y", *rows]), encoding="utf-8")
    flags = "--optimizer sgd --learning-rate 0.2 --passes 30"
    for command in (
        f"train line.pbtxt --data points.csv --out run {flags}",
        "infer run --data points.csv --out guesses.csv",
        "export run line.onnx",
    ):
        assert cli.main(command.split()) == 0
    (exported,) = ReferenceEvaluator("line.onnx").run(None, {"x": POINTS})
    np.testing.assert_allclose(exported, POINTS @ SLOPES, atol=0.05)
    guesses = np.genfromtxt("guesses.csv", delimiter=",", names=True)["prediction"]
    np.testing.assert_allclose(exported[:, 0], guesses, atol=1e-4)


def use_images():
    from PIL import Image

    Path("pictures/grey").mkdir(parents=True)
    Image.fromarray(PICTURE).save("pictures/grey/one.png")
    (sample,) = readers.image_folder("pictures", mode="L")()
    np.testing.assert_allclose(sample["pixel"], PICTURE.ravel() / 255, rtol=1e-6)


def use_caffe():
    from PIL import Image

    caffe.write_lmdb("records", [(PICTURE, 0)])
    Image.fromarray(PICTURE).save("listed.png")
    Path("list.txt").write_text("listed.png 0\n", encoding="utf-8")
    text = """
    layer { name: "a" type: "Data" top: "a"
            data_param { source: "records" backend: LMDB batch_size: 1 } }
    layer { name: "b" type: "ImageData" top: "b" top: "label"
            image_data_param { source: "list.txt" batch_size: 1 is_color: false } }
    layer { name: "sum" type: "Eltwise" bottom: "a" bottom: "b" top: "sum" }
    layer { name: "total" type: "InnerProduct" bottom: "sum" top: "total"
            inner_product_param { num_output: 1 weight_filler { value: 1 } } }
    """
    Path("net.prototxt").write_text(text, encoding="utf-8")
    net = caffe.Net("net.prototxt", caffe.TEST)
    assert net.forward()["total"].item() == 2 * PICTURE.sum()
    graph = caffe.draw.get_pydot_graph(text_format.Parse(text, NetParameter()), "LR")
    assert "total" in graph.to_string()
    net.save_hdf5("net.caffemodel.h5")
    assert parameters.load("net.caffemodel.h5")["total/0"].sum() == 6


uses = {name[4:]: use for name, use in dict(globals()).items() if name.startswith("use_")}
failed = []
for extra in options.only or uses:
    try:
        uses[extra]()
        print("used", extra)
    except Exception:
        traceback.print_exc()
        failed.append(extra)
sys.exit(f"These extras failed: {failed}" if failed else 0)
