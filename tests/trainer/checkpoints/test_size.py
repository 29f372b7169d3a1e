"""What a save leaves out: frozen weights that the folder has already, and state that is unused."""

import json
import shutil
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from benchmarks import saves as benchmark
from oarlock import FileFormatError, parameters, topology
from oarlock.topology import data_type, layer, parse_network
from oarlock.trainer import Checkpoints, EndIteration, SGDTrainer, handlers, optimizer
from oarlock.trainer.checkpoints.folder import Folder
from tests.trainer.checkpoints.runs import names, stop_at
from tests.trainer.models import assert_identical

KEPT = Path(__file__).parent / "kept"
X = layer.data("x", data_type.dense_vector(130))
HIDDEN = layer.fc(layer.fc(X, 130, name="a", bias_attr=False), 130, name="b", bias_attr=False)
Y = layer.data("y", data_type.dense_vector(1))
MODEL = parse_network(layer.square_error_cost(layer.fc(HIDDEN, 1, name="head"), Y))
SAMPLES = [(np.cos(np.arange(130) * n), float(n % 3)) for n in range(4)]
FIRST, SECOND = "frozen-000001.safetensors", "frozen-000002.safetensors"


def fit(checkpoint=None, passes=2, chosen=(), rule=None, pool=None, model=MODEL, freeze="_[ab].*"):
    pool = pool or parameters.create(model)
    trainer = SGDTrainer(rule or optimizer.Adam(0.01), freeze=freeze)
    trainer.train(SAMPLES, model, pool, passes, SAMPLES, list(chosen), 1, checkpoint=checkpoint)
    return {name: np.array(pool.get_parameter(name, 1)) for name in pool.get_names()}


def bases(folder):
    return [name for name in names(folder) if name.startswith("frozen")]


def checkpoints(folder):
    return sorted(folder.glob("checkpoint-*"))


def at_steps(steps, action):
    return lambda event: isinstance(event, EndIteration) and event.step in steps and action(event)


class OwnPool(parameters.IParameterPool):
    def __init__(self):
        self.arrays = dict(parameters.create(MODEL))

    def get_parameter(self, name, flag=None):
        return self.arrays[name]

    def get_names(self):
        return list(self.arrays)


@pytest.mark.parametrize("make", [lambda: None, OwnPool])
def test_frozen_weights_are_written_once_in_all_a_runs_saves_and_resumes(make, tmp_path):
    saves = Checkpoints(tmp_path, every=1, keep=None)
    fit(saves, chosen=[stop_at(EndIteration, 3)], pool=make())
    written = (tmp_path / FIRST).stat().st_mtime_ns
    weights = fit(saves, pool=make())
    assert bases(tmp_path) == [FIRST] and (tmp_path / FIRST).stat().st_mtime_ns == written
    assert_identical(weights, fit(pool=make()))
    assert_identical(parameters.load(tmp_path), weights)
    assert list(parameters.load(tmp_path)) == list(weights)
    newest = checkpoints(tmp_path)[-1]
    assert load_file(newest / "weights.safetensors").keys() == {"_head.w0", "_head.wbias"}
    plain = load_file(tmp_path / FIRST) | load_file(newest / "weights.safetensors")
    assert_identical({name: plain[name] for name in weights}, weights)


def assign(event):
    event.parameters["_a.w0"] *= 0.5


def edit_in_place(event):
    event.parameters.get_parameter("_a.w0")[0, 0] += 1


def train_elsewhere(event, pool):
    SGDTrainer(optimizer.Momentum(0.01), only="_a.w0").train(SAMPLES, MODEL, pool)


@pytest.mark.parametrize("how", ["assign", "in place", "own pool", "another trainer"])
def test_each_checkpoint_has_a_frozen_weight_as_a_handler_left_it(how, tmp_path):
    pool, seen = OwnPool() if how == "own pool" else parameters.create(MODEL), {}
    change = {
        "assign": assign,
        "in place": edit_in_place,
        "own pool": lambda event: pool.arrays["_a.w0"].__imul__(0.5),
        "another trainer": lambda event: train_elsewhere(event, pool),
    }[how]

    def note(event):
        seen[event.step] = {
            name: np.array(pool.get_parameter(name, 1)) for name in pool.get_names()
        }

    chosen = [at_steps([2, 3], change), at_steps(range(9), note)]
    fit(Checkpoints(tmp_path, every=1, keep=None), chosen=chosen, pool=pool)
    for each in checkpoints(tmp_path):
        assert_identical(parameters.load(each), seen[int(each.name.split("-")[-1])])
    assert len({each["_a.w0"].tobytes() for each in seen.values()}) == 3
    # Once it is left alone again, it is stored once again.
    assert bases(tmp_path) == [FIRST, SECOND]
    assert load_file(tmp_path / SECOND).keys() == {"_a.w0"}


@pytest.mark.parametrize("renamed", [False, True])
def test_a_base_goes_when_no_checkpoint_needs_it_under_any_name(renamed, tmp_path):
    def halve_both(event):
        for name in ("_a.w0", "_b.w0"):
            event.parameters[name] *= 0.5

    saves, chosen = Checkpoints(tmp_path, every=1, keep=2), [at_steps([5], halve_both)]
    early = fit(saves, 1, chosen)
    if renamed:
        checkpoints(tmp_path)[-1].rename(tmp_path / "mine")
    late = fit(saves, 2, chosen)
    assert bases(tmp_path) == [FIRST] * renamed + [SECOND]
    assert_identical(parameters.load(tmp_path), late)
    if renamed:
        assert_identical(parameters.load(tmp_path / "mine"), early)


def test_a_checkpoint_that_is_copied_alone_says_what_it_lacks(tmp_path):
    weights = fit(tmp_path / "run", 1)
    copy = shutil.copytree(checkpoints(tmp_path / "run")[0], tmp_path / "other" / "copy")
    with pytest.raises(FileFormatError, match=f"frozen weights in its run's {FIRST}.*Copy that"):
        parameters.load(copy)
    for place in (copy.parent, copy):
        shutil.copy(tmp_path / "run" / FIRST, place)
        assert_identical(parameters.load(copy), weights)
        (place / FIRST).write_bytes((place / FIRST).read_bytes()[:-1] + b"?")
        with pytest.raises(FileFormatError, match="missing or altered"):
            parameters.load(copy)


def test_a_run_goes_on_from_a_moved_checkpoint_beside_another_runs_base(tmp_path):
    fit(tmp_path / "run", 1)
    copy = shutil.copytree(
        checkpoints(tmp_path / "run")[0], tmp_path / "new" / "checkpoint-1-step-4"
    )
    shutil.copy(tmp_path / "run" / FIRST, copy)
    (copy.parent / FIRST).write_text("another run's")
    weights = fit(copy.parent, 2)
    assert_identical(parameters.load(copy.parent), weights)


def test_a_base_that_is_deleted_under_a_run_is_written_again(tmp_path):
    weights = fit(
        Checkpoints(tmp_path, 1), 1, [at_steps([3], lambda _: (tmp_path / FIRST).unlink())]
    )
    assert_identical(parameters.load(tmp_path), weights)


def test_bases_do_not_pile_up_if_each_start_dies_before_its_checkpoint(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Folder, "save", lambda *_: None)
        for _ in range(3):
            fit(tmp_path, 1)
            assert len(names(tmp_path)) == 1
    assert_identical(fit(tmp_path), fit())


def test_the_best_weights_of_a_handler_do_not_repeat_the_base(tmp_path):
    def stopper():
        return handlers.EarlyStopping(patience=9, restore_best=True)

    fit(tmp_path, 1, [stopper()])
    state = load_file(checkpoints(tmp_path)[0] / "state.safetensors")
    assert (130, 130) not in {each.shape for each in state.values()}
    # The best weights are then those from before this write.
    spoil = at_steps(
        [6], lambda event: event.parameters.update({"_a.w0": np.ones((130, 130))}, strict=False)
    )
    weights = fit(tmp_path, 3, [spoil, stopper()])
    assert_identical(weights, fit(None, 3, [spoil, stopper()]))
    assert_identical(parameters.load(tmp_path), weights)
    np.testing.assert_array_equal(weights["_a.w0"], parameters.create(MODEL)["_a.w0"])


def test_little_that_is_frozen_stays_in_a_checkpoint_of_format_1(tmp_path):
    weights = fit(tmp_path, 1, freeze="_head.*")
    (only,) = tmp_path.iterdir()
    assert load_file(only / "weights.safetensors").keys() == weights.keys()
    assert json.loads((only / "manifest.json").read_text())["format"] == 1


@pytest.mark.parametrize(("freeze", "most"), [((), 1.6), ("_a.*", 0.3)])
def test_a_save_copies_only_what_is_trained_and_that_once(freeze, most, tmp_path):
    model = parse_network(layer.square_error_cost(layer.fc(layer.fc(X, 8000, name="a"), 1), Y))
    pool, trainer = parameters.create(model), SGDTrainer(optimizer.Momentum(1e-4), freeze=freeze)
    trainer.train(SAMPLES, model, pool)
    tracemalloc.start()
    try:
        trainer.train(SAMPLES, model, pool, 2, checkpoint=tmp_path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 0.01 < peak / pool["_a.w0"].nbytes < most


@pytest.mark.parametrize("stop", [2, 4, 6, 7])
def test_plain_sgd_stores_no_state_and_momentum_can_come_and_go(stop, tmp_path):
    def script(checkpoint=None, *more):
        rule = optimizer.Momentum(0.001)
        momenta = {3: 0.9, 5: 0.0, 7: 0.5}
        switch = at_steps(momenta, lambda event: setattr(rule, "momentum", momenta[event.step]))
        return fit(checkpoint, 3, [switch, *more], rule)

    script(tmp_path, stop_at(EndIteration, stop))
    state = load_file(checkpoints(tmp_path)[-1] / "state.safetensors")
    assert ("optimizer._head.w0[0]" in state) == (stop > 3)
    assert_identical(script(tmp_path), script())


def test_a_run_of_plain_sgd_goes_on_with_momentum_from_rest(tmp_path):
    pool = parameters.ParameterPool(fit(tmp_path, 1, rule=optimizer.Momentum(0.001)))
    expected = fit(None, 1, rule=optimizer.Momentum(0.001, 0.9), pool=pool)
    assert_identical(fit(tmp_path, 2, rule=optimizer.Momentum(0.001, 0.9)), expected)


def test_a_checkpoint_of_format_2_resumes(tmp_path):
    """The files in kept/ stand for users' own, and must never be made again."""
    run = shutil.copytree(KEPT / "format-2", tmp_path / "run")
    manifest = json.loads((checkpoints(run)[0] / "manifest.json").read_text())
    assert manifest["format"] == 2 and manifest.keys() >= {"bases", "zeros", "repeats"}
    start = load_file(run / FIRST) | load_file(checkpoints(run)[0] / "weights.safetensors")
    model, stopper = topology.load(run), handlers.EarlyStopping(restore_best=True)
    weights = fit(run, 2, [stopper], optimizer.Momentum(0.001), model=model)

    w, b = np.float64(start["_head.w0"][:, 0]), float(start["_head.wbias"].item())
    for x, y in SAMPLES:
        features = x @ start["_a.w0"] @ start["_b.w0"]
        gradient = 2 * (features @ w + b - y)
        w, b = w - 0.001 * gradient * features, b - 0.001 * gradient
    np.testing.assert_allclose(
        parameters.load(checkpoints(run)[-1])["_head.w0"][:, 0], w, atol=1e-5
    )
    np.testing.assert_array_equal(weights["_a.w0"], start["_a.w0"])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_whole_process_holds_one_more_copy_while_it_saves(tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[3])
    plain, saving = (benchmark._measured(2048, "sgd", 0, each) for each in (None, str(tmp_path)))
    assert saving["peak"] - plain["peak"] < 1.5 * plain["weights"]
