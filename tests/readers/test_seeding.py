"""The random generators of a mapper in worker processes."""

import random

import numpy as np
import pytest

from oarlock import readers
from oarlock.base.passes import reading_pass

SEEDED_ON_IMPORT = """
import random
import numpy as np

np.random.seed(0)
random.seed(0)
OWN = np.random.default_rng(0)

def draws():
    return np.random.random(), random.random(), OWN.random()
"""


def in_processes(mapper, workers=2):
    return readers.xmap_readers(mapper, range(6), workers, processes=True)


def all_differ(*samples):
    return all(len(set(column)) == len(samples) for column in zip(*samples, strict=True))


def with_own_generators():
    modern, legacy, plain = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
    on_philox = np.random.RandomState(np.random.Philox(0))
    return lambda _: (modern.random(), legacy.normal(), plain.gauss(), on_philox.normal())


@pytest.fixture
def imported(tmp_path, monkeypatch):
    (tmp_path / "seeded_on_import.py").write_text(SEEDED_ON_IMPORT)
    monkeypatch.syspath_prepend(tmp_path)
    return __import__("seeded_on_import").draws


def test_no_generator_repeats_in_a_trainer_and_the_number_of_workers_does_not_matter(imported):
    own = with_own_generators()

    def read(number, workers):
        reader = in_processes(lambda n: (*own(n), *imported()), workers)
        with reading_pass(number):
            return list(readers.chain(reader, reader)())

    first = read(0, 1)
    assert all_differ(*first, *read(1, 1))
    assert read(0, 2) == first


@pytest.mark.slow
def test_no_generator_repeats_in_a_loop_that_builds_its_reader_anew(imported):
    own = with_own_generators()
    passes = [list(in_processes(lambda n: (*own(n), *imported()))()) for _ in range(2)]
    assert all_differ(*passes[0], *passes[1])


def test_seeds_that_the_script_sets_decide_the_numbers():
    def run(numpy_seed, python_seed, workers):
        np.random.seed(numpy_seed)
        random.seed(python_seed)
        own, normal, uniform = with_own_generators(), np.random.normal, random.random
        mapper = lambda n: (normal(), uniform(), random.random(), *own(n))  # noqa: E731
        return np.array(list(in_processes(mapper, workers)()))

    same = run(0, 0, 1) == run(1, 0, 2)
    assert not same[:, 0].any() and same[:, 1:].all()


def test_generators_that_were_seeded_alike_go_on_agreeing():
    image, mask = np.random.default_rng(5), np.random.default_rng(5)
    assert all(in_processes(lambda _: image.random() == mask.random(), 1)())


@pytest.mark.slow
def test_torch_s_generators():
    torch = pytest.importorskip("torch")

    def run(seed, workers):
        torch.manual_seed(seed)
        own = {"generator": torch.Generator().manual_seed(0)}
        mapper = lambda _: (torch.rand(()).item(), torch.rand((), **own).item())  # noqa: E731
        return list(in_processes(mapper, workers)())

    first, other = run(0, 1), np.array(run(1, 1))
    assert all_differ(*first) and first == run(0, 2)
    assert (other == first).tolist() == [[False, True]] * 6
