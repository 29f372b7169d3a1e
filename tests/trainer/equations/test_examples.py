"""Compiled or not, an equation's result equals calling it on NumPy arrays."""

import warnings

import pytest

from oarlock.trainer import SGDTrainer
from tests.trainer.equations.examples import COMPILED, ON_HOST
from tests.trainer.models import assert_close, numpy_training, regression, regression_samples


def train_and_compare(factory):
    topology, pool = regression()
    samples = regression_samples()
    expected, _ = numpy_training(factory(), dict(pool), samples)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        SGDTrainer(factory()).train(samples, topology, pool, batch_size=4)
    assert_close(pool, expected)
    return caught


@pytest.mark.parametrize("name", COMPILED)
def test_compiled_equation_matches_numpy(name):
    assert [str(each.message) for each in train_and_compare(COMPILED[name])] == []


@pytest.mark.parametrize("name", ON_HOST)
def test_host_equation_matches_numpy_with_one_warning_that_says_why(name):
    factory, reason = ON_HOST[name]
    (warning,) = train_and_compare(factory)
    assert "runs on the host" in str(warning.message)
    assert reason in str(warning.message)
    assert warning.filename == __file__
