from pathlib import Path

import jax

import oarlock
from oarlock.backend import device

PACKAGE = Path(oarlock.__file__).parent
MAY_ASK = ("backend",)


def test_the_platform_is_that_of_a_new_array():
    (where,) = jax.numpy.zeros(1).devices()
    assert (device.platform(), device.is_cpu()) == (where.platform, where.platform == "cpu")


def test_only_the_backend_asks_jax_for_its_platform():
    asking = [
        path.relative_to(PACKAGE)
        for path in PACKAGE.rglob("*.py")
        if "default_backend" in path.read_text()
    ]
    assert Path("backend/device.py") in asking
    assert [str(path) for path in asking if path.parts[0] not in MAY_ASK] == []
