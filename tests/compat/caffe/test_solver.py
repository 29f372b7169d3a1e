"""The solver's interface, its events, and its snapshots."""

import os

import numpy as np
import pytest

from oarlock import OarlockError, trainer
from oarlock.base.errors import ConfigError, DivergenceError, StaleEventError
from oarlock.compat import caffe
from oarlock.trainer import handlers
from tests.compat.caffe.nets import (
    assert_close,
    dense,
    drawn,
    inputs,
    layer,
    solver_message,
    weights_of,
)

X, TARGET = drawn(4, 3), drawn(4, 2)
LOSS = layer("EuclideanLoss", "y target", "loss")
LINEAR = inputs(x=X.shape, target=TARGET.shape) + dense("x", "y", 2) + LOSS
TESTED = "test_iter: 2 test_interval: 2 "


pytestmark = pytest.mark.usefixtures("in_a_folder")


def solver_of(settings="", net=LINEAR, kind=caffe.Solver, **options):
    solver = kind(solver_message(net, settings), **options)
    for each in (solver.net, *solver.test_nets):
        for name, values in {"x": X, "target": TARGET}.items():
            if name in each.inputs:
                each.blobs[name].data[...] = values
    return solver


def residual(net):
    w = weights_of(net)
    return X @ w["y/0"].T + w["y/1"] - TARGET


def test_after_a_step_the_blobs_show_its_pass_and_held_arrays_stay_live():
    solver = solver_of()
    solver.step(2)
    net, weight = solver.net, solver.net.params["y"][0].data
    before, error = weight.copy(), residual(net)
    stats = solver.one_step()
    loss = pytest.approx((error**2).sum() / 8)
    assert stats == {
        "iter": 2,
        "lr": 0.1,
        "time": stats["time"],
        "loss": {"total": loss, "loss": loss},
    }
    assert float(net.blobs["loss"].data) == loss
    assert_close(net.blobs["y"].data, error + TARGET)
    assert_close(net.blobs["y"].diff, error / 4)
    assert_close(net.params["y"][0].diff, 0.1 * error.T @ X / 4)
    assert_close(weight, before - 0.1 * error.T @ X / 4)
    weight[...] = 0
    error = residual(net)
    solver.step(1)
    assert_close(weight, -0.1 * error.T @ X / 4)

    net.blobs["x"].reshape(1, 3)
    net.blobs["target"].reshape(1, 2)
    bias = net.params["y"][1].data.copy()
    solver.step(1)
    assert_close(net.params["y"][1].data, 0.9 * bias)


def test_outputs_that_are_arrays_are_logged_with_the_steps_own_dropout(capsys):
    net = LINEAR.replace(LOSS, layer("Dropout", "y", "z", "loss_weight: 0.5"))
    solver = solver_of("display: 2", net + layer("Silence", "target", ""))
    solver.step(4)
    lines = capsys.readouterr().out.splitlines()
    loss = float(lines[10].rpartition("= ")[2])
    assert lines[10].startswith("Iteration 2 (") and lines[18].startswith(
        "    Train net output #7: z"
    )
    values = [float(line.split()[6]) for line in lines[11:19]]
    assert 0 in values and sum(values) / 2 == pytest.approx(loss, abs=1e-4)


def test_tests_use_the_trained_weights_and_reach_handlers():
    history, events = handlers.History(), []
    staged = layer("Reduction", "y", "sum", 'include { stage: "more" }')
    settings = f'{TESTED} test_iter: 1 test_state {{}} test_state {{ stage: "more" }} max_iter: 4'
    solver = solver_of(settings, LINEAR + staged, event_handler=[history, events.append])
    solver.solve()
    error = residual(solver.net)
    assert history.tests["step"].tolist() == [0, 2, 4] and len(history.batches["cost"]) == 4
    assert history.batches["learning_rate"].tolist() == [0.1] * 4
    assert isinstance(events[-1], trainer.EndTraining)
    assert history.tests["test1/sum"][-1] == pytest.approx((error + TARGET).sum(), abs=1e-5)
    result = solver.Test(0)
    assert result.cost == result.metrics["loss"] == pytest.approx((error**2).sum() / 8)
    assert solver.scalar_writer["test/loss"][-1] == (4, result.cost)
    solver.step(1)
    assert_close(solver.test_nets[0].blobs["y"].data, error + TARGET)


def test_a_handler_stops_a_solve_and_no_batch_is_lost(capsys):
    caffe.write_lmdb("db", [(np.full((1, 1), at / 100), at) for at in range(100)])
    data = layer("Data", "", "x target", 'data_param { source: "db" backend: LMDB batch_size: 1 }')
    solver = solver_of("max_iter: 50 base_lr: 0.001", data + dense("x", "y", 1) + LOSS)

    def stop(event):
        if isinstance(event, trainer.CompleteTrainOneBatch) and event.step == 9:
            assert solver.net.blobs["loss"].data == np.float32(event.cost)
            raise trainer.StopTraining

    solver.solve(event_handler=stop)
    assert capsys.readouterr().out.endswith(
        "solver_iter_9.solverstate\nOptimization stopped early.\n"
    )
    with pytest.raises(StaleEventError, match="was not kept"):
        solver.net.blobs["y"].data.sum()
    assert solver.net.forward(["target"])["target"] == solver.iter == 9


def test_inputs_of_different_lengths_and_state_that_runs_on():
    own = 'recurrent_param { num_output: 2 weight_filler { type: "xavier" } }'
    parts = inputs(x=(4, 1, 3), cont=(4, 1), static=(1, 2), target=TARGET.shape)
    net = parts + layer("LSTM", "x cont static", "y", own) + LOSS
    solver, by_hand = (caffe.Solver(solver_message(net, "iter_size: 2")) for _ in range(2))
    for each in (solver.net, by_hand.net):
        for name in each.inputs:
            each.blobs[name].data = 1 if name == "cont" else drawn(*each.blobs[name].shape)
    solver.step(1)
    for _ in range(2):
        by_hand.net.forward()
        by_hand.net.backward()
    for trained, blob in zip(solver.net.params["y"], by_hand.net.params["y"], strict=True):
        assert blob.diff.any()
        assert_close(trained.data, blob.data - 0.1 * blob.diff / 2)
    assert_close(solver.net.blobs["y"].data, by_hand.net.blobs["y"].data)


def test_a_divergence_leaves_the_last_good_iteration():
    solver = solver_of('base_lr: 1e12 lr_policy: "multistep" gamma: 0.5 stepvalue: [1, 4, 5]')
    with pytest.raises(DivergenceError) as caught:
        solver.step(9)
    assert solver.iter == caught.value.step - 1 > 0
    assert np.isfinite(solver.net.params["y"][0].data).all()
    assert solver.iter < 4 and solver.base_lr == 5e11
    solver.base_lr = 0.5
    assert rates(solver, range(solver.iter, 6))[-3:] == [0.5, 2.5e11, 1.25e11]


def test_changes_that_a_run_would_not_follow_are_refused():
    solver = solver_of()
    solver.snapshot()
    for change in (
        lambda event: setattr(solver, "iter", 5),
        lambda event: solver.restore("solver_iter_0.solverstate"),
        lambda event: solver.step(1),
    ):
        with pytest.raises(OarlockError, match="A handler cannot"):
            solver.step(1, change)
    solver.iter, solver.param.weight_decay = 3, 0.5
    with pytest.raises(ConfigError, match=r"set solver\.optimizer\.weight_decay"):
        solver.step(1)


def rates(solver, iterations):
    found = []
    for solver.iter in iterations:
        found.append(solver.GetLearningRate())
        assert solver.GetLearningRate() == solver.base_lr == solver.optimizer.lr == found[-1]
    return found


def test_an_assigned_rate_lasts_until_the_policy_sets_one(capsys):
    solver = solver_of('lr_policy: "multistep" stepvalue: [2, 2] gamma: 0.5')
    solver.base_lr = 0.3
    assert rates(solver, range(5)) == [0.3, 0.3, 0.05, 0.025, 0.025]
    solver = solver_of('lr_policy: "multifixed" stage_lr: [0.02, 0.2] stage_iter: [1, 3]')
    solver.base_lr = 0.3
    assert rates(solver, range(5)) == [0.02, 0.2, 0.2, 0.2, 0.2]
    printed = capsys.readouterr()
    assert printed.out.endswith("step = 2\nMultiFixed Status: Iteration 1, stage = 1\n")
    assert "sets the rate anew" in printed.err
    solver = solver_of()
    solver.base_lr, before = 0, weights_of(solver.net)
    solver.step(2)
    np.testing.assert_equal(weights_of(solver.net), before)


@pytest.mark.parametrize(("form", "suffix"), [("BINARYPROTO", ""), ("HDF5", ".h5")])
def test_a_restored_run_goes_on_exactly(form, suffix):
    settings = (
        f"solver_type: ADAM momentum: 0.9 snapshot_format: {form} snapshot: 3 snapshot_diff: true "
        'snapshot_prefix: "made/" lr_policy: "multistep" stepvalue: [1, 4] gamma: 0.5'
    )
    whole, resumed = (solver_of(settings, kind=caffe.get_solver) for _ in range(2))
    assert type(whole) is caffe.AdamSolver
    whole.step(5)
    os.rename("made", "moved")
    resumed.restore(f"moved/solver_iter_3.solverstate{suffix}")
    resumed.step(2)
    np.testing.assert_equal(weights_of(resumed.net), weights_of(whole.net))

    other = solver_of()
    with pytest.raises(OarlockError, match="has 4 arrays of history, which do not fit the 2"):
        other.restore(f"moved/solver_iter_3.solverstate{suffix}")
    with pytest.raises(OarlockError, match="not a whole"):
        other.restore(f"moved/solver_iter_3.caffemodel{suffix}")
    tuned = solver_of(f'weights: "moved/solver_iter_3.caffemodel{suffix}"')
    assert tuned.iter == other.iter == 0
    assert (tuned.net.params["y"][0].data != other.net.params["y"][0].data).all()


def test_every_cut_of_a_state_is_refused(tmp_path):
    solver = solver_of()
    solver.snapshot()
    content = (tmp_path / "solver_iter_0.solverstate").read_bytes()
    for length in range(len(content)):
        (tmp_path / "cut").write_bytes(content[:length])
        with pytest.raises(OarlockError, match="cut"):
            solver.restore("cut")


def test_a_class_picks_the_rule_and_the_gpu_is_reported(capsys):
    assert (
        solver_of('type: "Adam" solver_mode: GPU', kind=caffe.RMSPropSolver).optimizer.type
        == "RMSProp"
    )
    printed = capsys.readouterr()
    assert "runs on the CPU" in printed.out and "not the solver's type Adam" in printed.err


FAULTS = {
    'train_net: "a"': "both net_param and train_net",
    "test_iter: 1": "invalid test_interval of 0",
    "test_iter: 0 test_interval: 1": "test_iter: 0",
    'test_net: "a"': "0 test_iter for 1 test net",
    TESTED + "test_state {} test_state {}": "2 test_state for 1",
    'type: "Adamax"': "Did you mean 'Adam'",
    'type: "SGD" solver_type: SGD': "both type and",
    'type: "AdaGrad" momentum: 0.9': "momentum, which AdaGrad cannot use",
    'regularization_type: "l2"': "regularization_type 'l2'",
    "iter_size: 0": "iter_size: 0",
    "base_lr: nan": "must be finite",
    'lr_policy: "cosine"': "lr_policy 'cosine'",
    'lr_policy: ""': "no lr_policy",
    'lr_policy: "step"': "needs a stepsize",
    'lr_policy: "poly"': "no finite rate at iteration 0",
}


@pytest.mark.parametrize("settings", FAULTS)
def test_faulty_settings(settings):
    with pytest.raises(ConfigError, match=FAULTS[settings]):
        solver_of(settings).step(1)


def test_what_would_waste_a_run_is_refused_first(tmp_path):
    with pytest.raises(ConfigError, match="no loss"):
        solver_of(net=LINEAR.replace(LOSS, "")).solve()
    (tmp_path / "file").touch()
    with pytest.raises(OarlockError, match="Cannot write snapshots"):
        solver_of('max_iter: 5 snapshot_prefix: "file/snap"').solve()
