"""A blob is memory: edits reach its readers, and passes start from what the blobs hold."""

import numpy as np
import pytest

from oarlock.base.errors import ArgumentError, ConfigError, DivergenceError
from oarlock.compat import caffe
from oarlock.trainer import CompleteTrainOneBatch, handlers
from tests.compat.caffe.nets import (
    assert_close,
    dense,
    drawn,
    inputs,
    layer,
    net_of,
    solver_message,
    weights_of,
)

pytestmark = pytest.mark.usefixtures("in_a_folder")

X, TARGET, EDIT = drawn(2, 3), drawn(2, 2), drawn(2, 3, seed=1)
FORCED = "force_backward: true "
LOSS = layer("EuclideanLoss", "y t", "loss")
LINEAR = inputs(x=X.shape, t=TARGET.shape) + dense("x", "y", 2) + LOSS


def times(factor, bottom, top):
    return layer("Power", bottom, top, f"power_param {{ scale: {factor} }}")


def solver_of(settings="", net=LINEAR):
    solver = caffe.Solver(solver_message(net, settings))
    for each in (solver.net, *solver.test_nets):
        for name in each.inputs:
            each.blobs[name].data = {"x": X, "t": TARGET}[name]
    return solver


def gradient(net):
    """Of LINEAR's weight."""
    w = weights_of(net)
    return (X @ w["y/0"].T + w["y/1"] - TARGET).T @ X / 2


def test_an_edit_reaches_all_that_share_a_blob():
    net = net_of(
        inputs(x=X.shape),
        times(1, "x", "h"),
        times(2, "h", "left"),
        layer("Reshape", "h", "column", "reshape_param { shape { dim: [-1, 1] } }"),
        layer("Flatten", "column", "flat", "flatten_param { axis: 0 }"),
        times(3, "flat", "right"),
    )
    net.forward(x=X)
    flat = net.blobs["flat"].data
    net.blobs["h"].data[...] = EDIT
    assert_close(flat, EDIT.ravel())
    found = net.forward(start="left")
    assert_close(found["left"], 2 * EDIT)
    assert_close(found["right"], 3 * EDIT.ravel())
    flat[...] = 1
    assert (net.forward(start="left", end="left")["left"] == 2).all()
    net.forward()
    assert_close(flat, X.ravel())


def test_a_part_of_a_net_runs_at_shapes_that_the_rest_does_not_fit():
    net = net_of(FORCED, inputs(x=X.shape), times(2, "x", "h"), dense("h", "y", 2))
    w, wide = weights_of(net), drawn(1, 5)
    net.blobs["x"].reshape(1, 5)
    net.blobs["h"].data[...] = EDIT
    assert_close(net.forward(start="y")["y"], EDIT @ w["y/0"].T + w["y/1"])
    assert_close(net.forward(x=wide, end="h")["h"], 2 * wide)
    assert_close(net.backward(start="h", h=wide)["x"], 2 * wide)
    with pytest.raises(ConfigError, match="'y/0' would need shape"):
        net.forward()
    assert_close(net.forward(x=X)["y"], 2 * X @ w["y/0"].T + w["y/1"])
    net.blobs["h"].reshape(4, 3)
    with pytest.raises(ArgumentError, match=r"'h' has shape \(4, 3\), but the net's inputs"):
        net.forward(start="y")


def test_a_layer_in_place_on_a_reshaped_blob_leaves_the_source_alone():
    net = net_of(inputs(x=X.shape), layer("Flatten", "x", "y"), layer("TanH", "y", "y", name="t"))
    assert_close(net.forward(["x"], x=X)["x"], X)


SLOPES = {
    "ReLU": lambda y: y > 0,
    "Sigmoid": lambda y: y * (1 - y),
    "TanH": lambda y: 1 - y * y,
}


@pytest.mark.parametrize("kind", SLOPES)
def test_backward_goes_by_an_edited_activation(kind):
    active = layer(kind, "h", "h", name="act")
    net = net_of(FORCED, inputs(x=X.shape), times(2, "x", "h"), active, dense("h", "y", 2))
    net.forward(x=X)
    net.blobs["h"].data[...] = EDIT
    net.forward(start="y")
    at_h = TARGET @ net.params["y"][0].data
    assert_close(net.backward(end="y", y=TARGET)["h"], at_h)
    assert_close(net.params["y"][0].diff, TARGET.T @ EDIT)
    assert_close(net.backward(start="act", end="act")["h"], at_h * SLOPES[kind](EDIT))
    assert_close(net.backward(start="h")["x"], 2 * at_h * SLOPES[kind](EDIT))


def test_backward_may_end_inside_a_chain_of_layers_in_place():
    scale = layer("Scale", "h", "h", "scale_param { filler { value: 3 } }", name="scale")
    chain = scale + layer("ELU", "h", "h", name="elu")
    net = net_of(FORCED, inputs(x=X.shape), times(2, "x", "h"), chain)
    net.forward(x=X)
    slope = np.where(X > 0, 1, np.exp(6 * X))
    assert_close(net.backward(end="elu", h=EDIT)["h"], EDIT * slope)
    net.backward(start="scale", end="scale")
    assert_close(net.params["scale"][0].diff, (EDIT * slope * 2 * X).sum(0))


def test_a_layer_that_keeps_its_forward_pass_ignores_a_later_edit():
    pool = layer("Pooling", "x", "y", "pooling_param { global_pooling: true }")
    net = net_of(FORCED, inputs(x=(1, 1, 1, 3)), pool)
    net.forward(x=np.float32([[[[1, 5, 2]]]]))
    net.blobs["x"].data[...] = [9, 0, 0]
    assert net.backward(y=1)["x"].ravel().tolist() == [0, 1, 0]


def test_only_the_way_to_a_loss_is_gone_back_unless_forced():
    for forced in ("", FORCED):
        net = net_of(forced, LINEAR, dense("x", "side", 1))
        net.forward(x=X, t=TARGET)
        net.backward(side=1)
        assert net.params["side"][1].diff.item() == (2 if forced else 0)
        assert_close(net.params["y"][0].diff, gradient(net))


def test_callbacks_see_and_edit_each_layer():
    net = net_of(FORCED, inputs(x=X.shape), times(2, "x", "h"), times(3, "h", "y"))
    seen = []
    net.before_forward(seen.append)
    net.after_forward(lambda at: at == 1 and net.blobs["h"].data.fill(1))
    net.before_backward(seen.append)
    net.after_backward(lambda at: at == 2 and net.blobs["h"].diff.fill(5))
    assert (net.forward(x=X)["y"] == 3).all() and (net.backward(y=X)["x"] == 10).all()
    assert seen == [0, 1, 2, 2, 1, 0]


def test_the_small_members():
    net = net_of(FORCED, LINEAR.replace(LOSS, "").replace(inputs(t=TARGET.shape), ""))
    x, g, w = drawn(5, 3), drawn(5, 2), weights_of(net)
    values, diffs = net.forward_backward_all(x=x, y=g)
    assert_close(values["y"], x @ w["y/0"].T + w["y/1"])
    assert_close(diffs["x"], g @ w["y/0"])
    assert_close(net.params["y"][0].diff, g.T @ x)
    assert (net._blob_names, net._inputs, net._outputs) == (["x", "y"], [0], [1])
    assert (net._bottom_ids(1), net._top_ids(1), net._forward(0, 1)) == ([0], [1], 0)
    with pytest.raises(ArgumentError, match="'y/0' has shape"):
        net.params["y"][0].reshape(6)


@pytest.mark.parametrize("weight", [0, -2.5])
def test_a_loss_is_weighed_by_its_diff(weight):
    solver = solver_of("test_iter: 1 test_interval: 9 test_initialization: false")
    before, g = weights_of(solver.net)["y/0"], gradient(solver.net)
    solver.net.blobs["loss"].diff[...] = weight
    losses = solver.one_step()["loss"]
    assert losses["total"] == pytest.approx(weight * losses["loss"])
    assert_close(solver.net.params["y"][0].data, before - 0.1 * weight * g)
    solver.test_nets[0].blobs["loss"].diff[...] = 3
    result = solver.Test(0)
    assert result.cost == pytest.approx(3 * result.metrics["loss"])


def test_a_handler_cannot_reweigh_a_loss_unnoticed():
    solver = solver_of()
    with pytest.raises(ArgumentError, match="changed the diff of 'loss'"):
        solver.step(2, lambda event: solver.net.blobs["loss"].diff.fill(0))


@pytest.mark.parametrize("kind", ["SGD", "RMSProp"])
def test_a_diff_is_the_update_also_where_the_weight_is_too_large_to_show_it(kind):
    solver = solver_of(f'type: "{kind}" base_lr: 1e-12 rms_decay: 0.75')
    g = gradient(solver.net)
    solver.step(1)
    expected = 1e-12 * (g if kind == "SGD" else 2 * np.sign(g))
    np.testing.assert_allclose(solver.net.params["y"][0].diff, expected, rtol=1e-4)


def test_all_ways_to_step_agree_and_share_one_history(capsys):
    settings = (
        'type: "Adam" momentum: 0.9 iter_size: 2 clip_gradients: 0.5 weight_decay: 0.1 '
        'lr_policy: "step" stepsize: 2 gamma: 0.5 test_iter: 1 test_interval: 2'
    )
    whole, mixed = solver_of(settings), solver_of(settings)
    histories = handlers.History(), handlers.History()
    whole.step(3)
    whole.step(2, histories[0])
    clipped = capsys.readouterr().out.count("Gradient clipping")
    mixed.step(1)
    mixed.net.clear_param_diffs()
    for _ in range(2):
        mixed.net.forward()
        mixed.net.backward()
    mixed.apply_update()
    assert mixed.iter == 2 and mixed.lr == 0.05
    for _ in range(2):
        mixed.train(return_outputs=False)
    mixed.update()
    mixed.iter += 1
    calls = []
    mixed.add_callback(lambda: calls.append("start"), lambda: calls.append("ready"))
    mixed.step(2, histories[1])
    assert calls == ["start", "ready"] * 2
    assert capsys.readouterr().out.count("Gradient clipping") == clipped > 0
    for ours, theirs in zip(mixed.net.params["y"], whole.net.params["y"], strict=True):
        assert_close(ours.data, theirs.data)
        assert_close(ours.diff, theirs.diff)
    for table, column in [("batches", "cost"), ("batches", "loss"), ("tests", "loss")]:
        assert_close(*(getattr(each, table)[column] for each in histories))


def test_a_callback_edits_the_gradients():
    solver = solver_of()
    before = weights_of(solver.net)["y/0"]
    solver.add_callback(lambda: None, lambda: solver.net.params["y"][0].diff.fill(2))
    solver.step(2)
    assert_close(solver.net.params["y"][0].data, before - 0.4)


def test_a_generator_learns_from_its_outputs_diff():
    solver = solver_of("max_iter: 1", FORCED + inputs(x=X.shape) + dense("x", "y", 2))
    with pytest.raises(ConfigError, match="no loss"):
        solver.solve()
    before, events = weights_of(solver.net)["y/0"], []
    solver.net.blobs["y"].diff[...] = TARGET
    solver.step(2, events.append)
    assert_close(solver.net.params["y"][0].data, before - 0.2 * TARGET.T @ X)
    assert sum(isinstance(each, CompleteTrainOneBatch) for each in events) == 2
    solver.net.blobs["y"].diff[...] = np.nan
    with pytest.raises(DivergenceError, match="iteration 2, the diff of 'y/0'"):
        solver.step(1)
    assert solver.iter == 2 and np.isfinite(solver.net.params["y"][0].data).all()


def test_dragons_names(tmp_path):
    (tmp_path / "solver.prototxt").write_text(
        str(solver_message(LINEAR, "test_iter: 1 test_interval: 1"))
    )
    solver = caffe.SGDSolver(proto_txt="solver.prototxt")
    first = weights_of(solver.net)
    assert solver.net.losses == ["loss"] and solver.net.params["y"][0].lr_multiplier == 1
    assert solver.tests[0](x=X, t=TARGET) == solver.train(x=X, t=TARGET)
    g = gradient(solver.net)
    solver.update()
    assert_close(solver.net.params["y"][0].data, first["y/0"] - 0.1 * g)
    assert solver.iter == 0 and not solver.net.params["y"][0].diff.any()

    solver.param.weight_decay = 2
    solver.InitTrainNet()
    with pytest.raises(ConfigError, match="weight_decay"):
        solver.update()
    for build in ("ParseUpdateParam", "InitTestNets", "BuildNets", "BuildOptimizer"):
        getattr(solver, build)()
    solver.update()
    assert_close(solver.test_nets[0].params["y"][0].data, 0.8 * first["y/0"])


def test_files_that_caffe_would_load_in_part_are_refused(tmp_path):
    import h5py

    body = inputs(x=X.shape) + dense("x", "a", 2)
    net_of(body, layer("ReLU", "a", "a", name="a/relu")).save("whole.h5")
    with h5py.File("whole.h5") as file:
        assert list(file["data/a"]) == ["0", "1"]
    with pytest.raises(ConfigError, match="'block/b' in HDF5"):
        net_of(body, dense("a", "block/b", 2)).save("part.h5")
    solver = solver_of(
        "snapshot: 5 snapshot_format: HDF5", LINEAR.replace('name: "y"', 'name: "a/y"')
    )
    with pytest.raises(ConfigError, match="'a/y' in HDF5"):
        solver.step(1)
    with pytest.raises(ConfigError, match="two layers are named 'a'"):
        net_of(body, dense("a", "b", 2, name="a")).save("twice.caffemodel")
    net_of(body, layer("ReLU", "a", "a")).save("named.caffemodel")
    saved = caffe.caffe_pb2.NetParameter.FromString((tmp_path / "named.caffemodel").read_bytes())
    assert [each.name for each in saved.layer] == ["x", "a", "a#2"]
    assert {each.name for each in tmp_path.iterdir()} == {"whole.h5", "named.caffemodel"}
