import contextlib
import sys

import numpy as np
import pytest

from oarlock import MissingExtraError
from oarlock.trainer import Checkpoints, EndIteration, EndPass
from oarlock.trainer.handlers import TensorBoard
from tests.trainer.handlers.runs import SAMPLES, Killed, Witness, raise_at, result, run, trainer_of
from tests.trainer.models import classifier


def scalars(folder):
    """As TensorBoard's library reads them, checked against the reader of its web server."""
    from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

    reader = event_accumulator.EventAccumulator(str(folder)).Reload()
    found = {t: [(e.step, e.value) for e in reader.Scalars(t)] for t in reader.Tags()["scalars"]}
    served = plugin_event_accumulator.EventAccumulator(str(folder)).Reload()
    for tag, points in found.items():
        assert [each.step for each in served.Tensors(tag)] == [step for step, _ in points]
    return found


def test_tensorboard_reads_back_every_figure_of_several_calls(tmp_path):
    (topology, pool), trainer, witness = classifier(), trainer_of(), Witness()
    board = TensorBoard(tmp_path)
    for _ in range(2):
        trainer.train(SAMPLES, topology, pool, 1, SAMPLES, [board, witness], 4)
    expected = {"batch/learning_rate": [(step, np.float32(0.1)) for step in range(1, 11)]}
    for kind, step, cost, error in witness.rows:
        expected.setdefault(f"{kind}/cost", []).append((step, np.float32(cost)))
        expected.setdefault(f"{kind}/classification_error", []).append((step, np.float32(error)))
    assert scalars(tmp_path) == expected and len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("place", [(EndIteration, 9), (EndPass, 10), (EndIteration, 14)])
def test_a_resumed_run_shows_each_point_once(place, tmp_path):
    run(TensorBoard(tmp_path / "unbroken"))
    for extra in [[raise_at(Killed, *place)], [], []]:
        with contextlib.suppress(Killed):
            checkpoint = Checkpoints(tmp_path / "run", every=5)
            run([TensorBoard(tmp_path / "cut"), *extra], checkpoint=checkpoint)
    assert scalars(tmp_path / "cut") == scalars(tmp_path / "unbroken")


def test_another_runs_events_stay_on_disk(tmp_path):
    run(TensorBoard(tmp_path))
    (first,) = tmp_path.iterdir()
    content = first.read_bytes()
    with pytest.warns(UserWarning, match="holds the events of an earlier run"):
        run(TensorBoard(tmp_path), 1)
    assert first.read_bytes() == content and len(scalars(tmp_path)["batch/cost"]) == 5


def test_tags_keep_the_users_names(tmp_path):
    (board := TensorBoard(tmp_path))(result(1e300, 3, **{"größe <1>": 2.0}))
    board.state_dict()
    assert scalars(tmp_path) == {"test/cost": [(3, np.inf)], "test/größe <1>": [(3, 2.0)]}


def test_a_missing_writer_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    with pytest.raises(MissingExtraError, match="extra 'tensorboard'"):
        TensorBoard(tmp_path)
