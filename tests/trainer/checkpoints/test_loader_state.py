"""Loaders that keep a state of their own, or have other libraries' methods."""

import numpy as np
import pytest

from oarlock import OarlockError, readers
from oarlock.trainer import EndIteration
from tests.trainer.checkpoints.resuming import ROWS, check_resumes, train
from tests.trainer.checkpoints.runs import stop_at
from tests.trainer.models import assert_identical


class Shuffler:
    """Each pass's order follows from the one before, so replaying one pass cannot resume it."""

    def __init__(self):
        self.state, self.reads = {"order": list(range(40)), "at": 0}, 0

    def __iter__(self):
        state = self.state
        while state["at"] < 40:
            state["at"] += 1
            self.reads += 1
            yield self.row(state["order"][state["at"] - 1])
        state["order"], state["at"] = [(7 * each + 3) % 40 for each in state["order"]], 0

    def row(self, number):
        return ROWS[number]

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Called(Shuffler):
    def __call__(self):
        return iter(self)


class Cursor:
    def __init__(self):
        self.at = 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.at == 40:
            raise StopIteration
        self.at += 1
        return self.row(self.at - 1)

    def row(self, number):
        return ROWS[number]

    def get_state(self):
        return bytes([self.at])

    def set_state(self, state):
        (self.at,) = state


class Forgetful(Cursor):
    def set_state(self, state):
        self.at = state[0] + 1


class Unstorable(Cursor):
    def get_state(self):
        return object()


class Drawing(Cursor):
    """Its draws change only late samples, so the batch that is read again does not show them."""

    def row(self, number):
        noise = np.random.normal()
        return {**ROWS[number], "y": ROWS[number]["y"] + noise * (number > 35)}


@pytest.mark.parametrize(
    "make", [Shuffler, Called, *(lambda k=k: k for k in (Cursor, Forgetful, Unstorable, Drawing))]
)
def test_a_resume_is_exact_whether_or_not_the_state_is(make, tmp_path):
    check_resumes(lambda: {"reader": make()}, tmp_path)


def test_a_resume_reads_one_trained_batch_again_and_no_more(tmp_path):
    train(first := Shuffler(), tmp_path, [stop_at(EndIteration, 15)], num_passes=2)
    assert first.reads > 15 * 4
    train(second := Shuffler(), tmp_path, num_passes=2)
    assert second.reads == 6 * 4


def test_a_large_state_is_copied_seldom(tmp_path):
    copies = []

    class Large(Shuffler):
        def state_dict(self):
            copies.append(self.state["at"])
            return {**self.state, "table": np.zeros(13_000, np.uint8)}

    train(Large(), tmp_path / "once", num_passes=1)
    assert copies == [0, 16, 32]
    check_resumes(lambda: {"reader": Large()}, tmp_path)


def test_other_data_is_refused_despite_a_state(tmp_path):
    train(Shuffler(), tmp_path, [stop_at(EndIteration, 5)])
    other = Shuffler()
    other.row = lambda number: ROWS[-number]
    with pytest.raises(OarlockError, match="The data of pass 0 differs"):
        train(other, tmp_path)


def test_a_data_set_needs_only_a_length_and_items():
    class Rows:
        epochs = ()

        def __len__(self):
            return 40

        def __getitem__(self, at):
            return ROWS[at % 40]

        def set_epoch(self, epoch):
            self.epochs += (epoch,)

    assert_identical(train(readers.buffered(rows := Rows(), 2)), train(ROWS))
    assert len(list(readers.firstn(rows, 50)())) == 40
    assert rows.epochs == (0, 1, 2)


def test_a_dict_of_data_sets_is_refused():
    with pytest.raises(OarlockError, match=r"pick one, as in data\['train'\]"):
        train({"train": ROWS, "test": ROWS})
