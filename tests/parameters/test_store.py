"""The step's side of a pool: loans, donation, and pools that users write."""

import threading

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from oarlock import ArgumentError
from oarlock.parameters import IParameterPool, ParameterFlag, ParameterPool
from oarlock.parameters.pool import store_of

ONES = np.ones((64, 64), np.float32)
double = jax.jit(lambda arrays: jax.tree.map(lambda each: 2 * each, arrays), donate_argnums=0)


def step(pool):
    store = store_of(pool)
    with store.lock:
        taken = store.donate(["w"], {"w": lambda each: each.astype("f", copy=False)})
        store.put(double(taken))
    return taken["w"]


@pytest.fixture
def pool():
    return ParameterPool({"w": ONES, "other": ONES})


def test_an_edit_reaches_the_next_step_and_a_late_one_fails(pool):
    step(pool)
    lent = pool.get_parameter("w")
    lent += 1
    step(pool)
    with pytest.raises(ValueError, match="read-only"):
        lent += 1
    assert_array_equal(lent, 3 * ONES)
    assert_array_equal(pool["w"], 6 * ONES)
    pool.get_parameter("w")[:] = 5
    step(pool)
    assert_array_equal(pool["w"], 10 * ONES)


def test_views_are_locked_with_their_array_and_copies_are_not(pool):
    lent = pool.get_parameter("w")
    views, copies = [lent[0], lent.T[1:], lent.reshape(-1)], [lent.copy(), lent + 1, lent[[0]]]
    views[0][0] = 9
    assert store_of(pool).donate(["w"])["w"][0, 0] == 9
    assert [each.flags.writeable for each in views + copies] == [False] * 3 + [True] * 3


def test_a_view_that_outlives_the_loan_cannot_touch_the_weights(pool):
    view = np.asarray(pool.get_parameter("w"))[0]
    taken = store_of(pool).donate(["w"])["w"]
    view[:] = -1
    assert_array_equal(taken, ONES)


def test_a_loan_outlasts_a_get_and_a_step_on_other_parameters(pool):
    lent = pool.get_parameter("other")
    before = store_of(pool).get(["other"])["other"]
    step(pool)
    lent += 1
    assert_array_equal(before, ONES)
    assert_array_equal(store_of(pool).get(["other"])["other"], 2 * ONES)


def test_weights_stay_on_the_device_and_reading_them_does_not_block_donation(pool):
    store = store_of(pool)
    step(pool)
    resident = store.get(["w"])["w"]
    copies = [pool["w"], pool.get_parameter("w", ParameterFlag.READ_ONLY)]
    assert step(pool) is resident
    assert resident.is_deleted()
    assert_array_equal(copies, [2 * ONES] * 2)


def test_float64_runs_as_float32_and_changes_only_when_trained():
    pool = ParameterPool({"w": np.float64([0.1])})
    assert store_of(pool).donate(["w"])["w"].dtype == np.float32
    assert_array_equal(pool["w"], np.float64([0.1]), strict=True)
    step(pool)
    assert_array_equal(pool["w"], np.float32([0.2]), strict=True)


def test_a_read_from_another_thread_waits_for_the_step(pool):
    store, seen = store_of(pool), []
    reader = threading.Thread(target=lambda: seen.append(pool["w"]))
    with store.lock:
        results = double(store.donate(["w"]))
        reader.start()
        reader.join(0.05)
        store.put(results)
    reader.join()
    assert_array_equal(seen, [2 * ONES])


class OwnPool(IParameterPool):
    def __init__(self, hand_out=lambda array: array):
        self.array, self.hand_out = ONES.astype(np.float64), hand_out

    def get_parameter(self, name, flag=ParameterFlag.READ_WRITE):
        return self.hand_out(self.array)

    def get_names(self):
        return ["w"]


def test_a_users_pool_is_read_and_written_at_every_step():
    own = OwnPool()
    assert store_of(own).shapes() == {"w": (64, 64)}
    step(own)
    own.array += 1
    step(own)
    assert_array_equal(own.array, 6 * ONES)


def locked(array):
    return np.broadcast_to(array, array.shape)


@pytest.mark.parametrize("hand_out", [np.copy, np.ndarray.tolist, np.int32, locked])
def test_a_users_pool_that_would_lose_the_training_is_refused(hand_out):
    with pytest.raises(ArgumentError, match="OwnPool cannot receive trained values for 'w'"):
        step(OwnPool(hand_out))


def test_a_dict_is_not_a_pool():
    with pytest.raises(ArgumentError, match="must be a parameter pool, got dict"):
        store_of({"w": ONES})
