"""Compiled steps are kept on disk with no setting, and no fault of that stops a run."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from oarlock.backend import compile_cache


@pytest.fixture
def home(tmp_path, monkeypatch):
    """As a user has it: JAX's own cache is off."""
    monkeypatch.delenv("OARLOCK_COMPILE_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(compile_cache, "_QUICKEST_SECONDS", 0)
    own = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", None)
    yield tmp_path
    jax.config.update("jax_compilation_cache_dir", own)
    reset_cache()


def tripled(value, factor=3.0):
    lowered = jax.jit(lambda x: factor * x).lower(jnp.float32(0))
    return compile_cache.compiled(lowered)(jnp.float32(value))


def entries(home):
    return sorted(home.rglob("*-cache"))


def test_a_private_folder_gets_the_step_and_no_setting_stays_changed(home):
    before = dict(jax.config.values)
    assert tripled(2) == 6
    (entry,) = entries(home)
    assert entry.parent.stat().st_mode & 0o777 == 0o700
    assert jax.config.values == before
    assert jax.jit(lambda x: x - 7)(8) == 1 and entries(home) == [entry]


def test_an_entry_that_was_cut_short_is_replaced(home):
    tripled(1)
    (entry,) = entries(home)
    entry.write_bytes(entry.read_bytes()[:100])
    assert tripled(2) == 6 and tripled(3) == 9
    assert entry.stat().st_size > 100


def test_the_entries_that_were_used_last_stay_within_the_bound(home, monkeypatch):
    tripled(1)
    (old,) = entries(home)
    os.utime(old, (0, 0))
    monkeypatch.setattr(compile_cache, "MOST_BYTES", old.stat().st_size * 1.5)
    tripled(1, factor=5.0)
    assert len(entries(home)) == 1 and not old.exists()


def test_another_processor_gets_another_folder(home, monkeypatch):
    first = compile_cache.folder()
    monkeypatch.setattr(compile_cache, "_processor", compile_cache._processor.__wrapped__)
    assert compile_cache.folder() == first
    monkeypatch.setattr("platform.machine", lambda: "other")
    assert compile_cache.folder() not in (first, None)


@pytest.mark.parametrize("why", ["off", "no home", "readable", "replaceable", "JAX's own"])
def test_it_is_left_alone_where_it_is_off_or_not_safe(home, monkeypatch, why):
    if why == "off":
        monkeypatch.setenv("OARLOCK_COMPILE_CACHE", "off")
    elif why == "no home":
        (home / "oarlock").touch()
    elif why == "readable":
        compile_cache.folder().chmod(0o755)
    elif why == "replaceable":
        home.chmod(0o777)
    else:
        jax.config.update("jax_compilation_cache_dir", str(home / "own"))
    assert compile_cache.folder() is None
    assert tripled(2) == 6 and not entries(home / "oarlock")


@pytest.mark.slow
@pytest.mark.optimized
def test_a_second_run_compiles_no_step_prints_nothing_and_gives_the_same_bits(home):
    code = """
import jax, zlib
from oarlock import parameters, readers
from oarlock.topology import data_type, layer, parse_network
from oarlock.trainer import SGDTrainer, optimizer
hits = []
jax.monitoring.register_event_listener(lambda name, **_: hits.append(name.endswith("cache_hits")))
x = layer.data("pixel", data_type.dense_vector(64))
label = layer.data("label", data_type.integer_value(10))
model = parse_network(layer.classification_cost(layer.fc(x, 10, "softmax", "out"), label))
pool, digits = parameters.create(model), readers.firstn(readers.datasets.digits("train"), 64)
SGDTrainer(optimizer.Adam()).train(digits, model, pool, event_handler=lambda _: None)
print(sum(hits), zlib.crc32(pool["_out.w0"].tobytes()))
"""
    options = {"cwd": Path(__file__).parents[2], "capture_output": True, "text": True}
    first, second = (subprocess.run([sys.executable, "-c", code], **options) for _ in range(2))
    assert first.stderr == second.stderr == ""
    assert first.stdout.split() == ["0", second.stdout.split()[1]]
    assert second.stdout.split()[0] == "1"
