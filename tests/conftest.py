import gc
import os
import signal
from pathlib import Path

import jax
import pytest

from oarlock.trainer.runtime import model

SHARED = Path(__file__).resolve().parents[2] / "shared"

# A shell starts a background job with Ctrl-C ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Every core has a worker already, and torch's threads would spin while they wait for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# The processes that tests start leave nothing in the home folder.
os.environ.setdefault("OARLOCK_COMPILE_CACHE", "off")


@pytest.fixture
def shared():
    """Find a file of the real systems' corpus beside the checkout, or skip the test."""

    def find(relative):
        if not (SHARED / relative).exists():
            pytest.skip(f"../shared/{relative} is absent")
        return SHARED / relative

    return find


@pytest.fixture(autouse=True, scope="session")
def _repeat_no_work(tmp_path_factory):
    """Many tests compile the same program, and the collector would scan all modules often."""
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("compiled")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    gc.freeze()
    gc.set_threshold(100_000, 20, 20)


@pytest.fixture(autouse=True)
def _compile_quickly(request):
    """Most tests spend their time compiling programs that run once, on a few numbers."""
    quick = request.node.get_closest_marker("optimized") is None
    jax.config.update("jax_disable_most_optimizations", quick)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(quick))
        # Trainers share compiled steps, but not those of a test that patches or counts them.
        watches = {"mock", "counting_compiles"} & vars(request.module).keys()
        if not quick or watches or "monkeypatch" in request.fixturenames:
            patch.setattr(model, "_models", model.Cache(16))
        yield
