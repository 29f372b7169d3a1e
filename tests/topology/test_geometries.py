"""Convolution and pooling over random geometries, and over all small ones for their sizes."""

import random
from itertools import product

import pytest

from oarlock import ConfigError
from tests.topology.catalogue.checks import check_case
from tests.topology.catalogue.convolution import Conv
from tests.topology.catalogue.pooling import ZEROS_AND_ONES, Pool

SEEDS = [pytest.param(n, marks=[pytest.mark.slow] * (n >= 3)) for n in range(10)]


def pair(draw, least, most):
    return draw.randint(least, most), draw.randint(least, most)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_convolution(seed):
    draw = random.Random(seed)
    while True:
        groups = draw.randint(1, 2)
        conv = Conv(
            shape=(groups * draw.randint(1, 2), *pair(draw, 1, 4)),
            filters=groups * draw.randint(1, 2),
            window=pair(draw, 1, 3),
            stride=pair(draw, 1, 3),
            padding=pair(draw, 0, 2),
            dilation=pair(draw, 1, 2),
            groups=groups,
            transposed=seed % 2 == 1,
        )
        if min(conv.extent()) >= 1:
            break
    check_case(conv.case(repr(conv)))


@pytest.mark.parametrize(
    "conv",
    [
        Conv((1, 3, 6), 1, (2, 2), (2, 2), (0, 1)),
        Conv((2, 6, 3), 2, (2, 2), (2, 2), (1, 0), groups=2),
        Conv((1, 2, 4), 1, (3, 2), (1, 2), (1, 1), transposed=True),
        Conv((2, 4, 2), 2, (2, 3), (2, 2), (1, 0), transposed=True),
    ],
)
@pytest.mark.optimized
def test_geometries_whose_plain_convolution_aborts_xla(conv):
    check_case(conv.case(repr(conv)))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_pooling(seed):
    draw = random.Random(seed)
    while True:
        window = pair(draw, 1, 4)
        pool = Pool(
            kind=("max", "avg")[seed % 2],
            shape=(1, *pair(draw, 1, 7)),
            window=window,
            stride=pair(draw, 1, 3),
            padding=tuple(draw.randrange(size) for size in window),
            ceil=draw.random() < 0.5,
            exclude=draw.random() < 0.5,
        )
        if pool.spans(0) and pool.spans(1):
            break
    ties = {"values": ZEROS_AND_ONES, "gradients": pool.tie_gradients(slice(1))}
    check_case(pool.case(repr(pool), **ties if pool.kind == "max" else {}))


def test_every_small_pool_has_its_size_or_is_refused():
    for length, window, stride, padding, ceil in product(
        range(1, 8), range(1, 5), range(1, 5), range(4), (False, True)
    ):
        pool = Pool("max", (1, 1, length), (1, window), (1, stride), (0, padding), ceil)
        if pool.spans(1) and all(pool.spans(1)):
            assert pool.build().shape == (1, 1, len(pool.spans(1))), pool
        else:
            with pytest.raises(ConfigError, match="no output|no pixel"):
                pool.build()


def test_every_small_convolution_has_its_size_or_is_refused():
    for length, window, stride, padding, dilation, transposed in product(
        range(1, 6), range(1, 4), range(1, 4), range(3), (1, 2), (False, True)
    ):
        settings = (1, window), (1, stride), (0, padding), (1, dilation)
        conv = Conv((1, 1, length), 1, *settings, transposed=transposed)
        if min(conv.extent()) >= 1:
            assert conv.build().shape == (1, *conv.extent()), conv
        else:
            with pytest.raises(ConfigError, match="no output"):
                conv.build()
