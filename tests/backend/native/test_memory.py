"""A step's scratch memory is kept for the next step."""

import platform
import re
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from oarlock.backend.cpu.huge_pages import _SETTING, _is_allowed
from oarlock.backend.native import library
from oarlock.backend.native.memory import keep_scratch, release_scratch
from oarlock.base.memory import _figure
from oarlock.trainer.runtime.preflight import CheckedJit

pytestmark = pytest.mark.skipif(
    library.in_use() == library.PLAIN or platform.libc_ver()[0] != "glibc",
    reason="it needs the kernels, and glibc",
)

SIZE = 1 << 26


@partial(jax.jit, static_argnames="size")
def step(count, size=SIZE):
    return jax.lax.fori_loop(0, count, lambda _, x: x + 1, jnp.zeros(size // 4) + count)[5]


def run(size=SIZE):
    assert step(1, size) == 2
    # XLA frees its scratch just after the result is ready.
    time.sleep(0.2)


def resident():
    return _figure("proc/self/status", "RssAnon")


def test_later_steps_fault_nothing_in_and_the_block_can_be_given_back():
    keep_scratch()
    faults = []
    for _ in range(4):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        run()
        faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    # Even in huge pages, a new block would take 32.
    assert min(faults) < 32
    held = resident()
    release_scratch()
    assert held - resident() > 0.9 * SIZE


def test_arrays_keep_their_values_while_others_take_and_free_blocks():
    keep_scratch()
    random, held = np.random.default_rng(0), {}
    filled = jax.jit(jnp.full, static_argnums=0)
    for number in range(60):
        held[number] = filled(int(random.choice([5, 6, 9, 33, 40])) << 18, np.float32(number))
        if len(held) > 3:
            value = random.choice(list(held))
            assert (np.asarray(held.pop(value)) == value).all()


def advised():
    mappings = re.findall(
        r"\nSize: +(\d+) kB.*?VmFlags:(.*?)\n", Path("/proc/self/smaps").read_text(), re.S
    )
    return sum(int(kib) << 10 for kib, flags in mappings if "hg" in flags.split())


def advised_after_each_use(size):
    keep_scratch()
    sizes = [advised()]
    for _ in range(10):
        run(size)
        sizes.append(advised())
    return sizes


@pytest.mark.parametrize("size", [SIZE, SIZE // 8])
def test_only_a_block_that_is_used_often_gets_huge_pages(size):
    if not _is_allowed() or "[always]" in _SETTING.read_text():
        pytest.skip("the system does not leave huge pages to a program")
    # In this process, the block could lie in a part of the heap that NumPy has advised already.
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
        sizes = fresh.submit(advised_after_each_use, size).result()
    assert sizes[3] <= sizes[0] and sizes[-1] - sizes[3] > 0.9 * size


@pytest.mark.slow
def test_an_idle_block_is_given_back():
    keep_scratch()
    run()
    held, deadline = resident(), time.monotonic() + 60
    while held - resident() < 0.9 * SIZE and time.monotonic() < deadline:
        time.sleep(0.5)
    assert held - resident() > 0.9 * SIZE


def test_a_large_step_is_not_queued_behind_another():
    checked = CheckedJit(lambda state, _: step(state).astype(int), batch=1, donates=False)
    state = checked(jnp.asarray(2), ())
    checked.ready(state, ())
    assert state.is_ready()
