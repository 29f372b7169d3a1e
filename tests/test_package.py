"""What an installed oarlock holds, and what importing it does."""

import os
import pkgutil
import re
import subprocess
import sys
import zipfile
from importlib import import_module
from pathlib import Path

import pytest

import oarlock

ROOT = Path(__file__).resolve().parents[1]
MODULES = [each.name for each in pkgutil.walk_packages(oarlock.__path__, "oarlock.")]


def python(*arguments, cwd=ROOT, path=ROOT):
    """What a new interpreter prints, when it finds oarlock in `path`."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": str(path)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("module", ["oarlock", "oarlock.readers", "oarlock.cli"])
def test_importing_loads_no_jax(module):
    loaded = python("-c", f"import sys, {module}; print(*sys.modules)").split()
    assert module in loaded
    assert not {"jax", "jaxlib"} & set(loaded)


def test_importing_everything_changes_no_jax_setting():
    program = """
import importlib, os, sys
import jax

settings, environment = dict(jax.config.values), dict(os.environ)
for name in sys.argv[1:]:
    importlib.import_module(name)
print([name for name, value in settings.items() if jax.config.values[name] != value])
print(sorted(environment.items() ^ os.environ.items()))

# JAX refuses this once a backend has started, so an import must not start one.
jax.config.update("jax_num_cpu_devices", 3)
print(len(jax.devices("cpu")))
"""
    assert "oarlock.trainer.sgd" in MODULES
    assert python("-c", program, *MODULES).splitlines() == ["[]", "[]", "3"]


def test_every_public_name_exists_and_is_listed_once():
    modules = [oarlock, *map(import_module, MODULES)]
    listed = [(each, name) for each in modules for name in getattr(each, "__all__", ())]
    assert (oarlock.trainer, "SGDTrainer") in listed
    assert [(module, name) for module, name in listed if not hasattr(module, name)] == []
    assert len(set(listed)) == len(listed)


def test_an_unknown_name_is_an_attribute_error():
    assert set(oarlock.__all__) <= set(dir(oarlock))
    with pytest.raises(AttributeError, match="no attribute 'train'"):
        _ = oarlock.train


def test_a_built_wheel_is_whole_and_runs_the_demo(tmp_path):
    # With no flag, build makes the wheel from a source archive, which checks that too.
    python("-m", "build", "--no-isolation", "--outdir", tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    patterns = ("*.py", "*.pyi", "*.proto", "py.typed", "digits.csv.gz", "digits.LICENSE")
    for pattern in patterns:
        needed = {each.relative_to(ROOT).as_posix() for each in (ROOT / "oarlock").rglob(pattern)}
        assert needed and needed <= names, pattern
    info = f"oarlock-{oarlock.__version__}.dist-info"
    assert {name.split("/")[0] for name in names} == {"oarlock", info}
    assert {f"{info}/licenses/LICENSE", f"{info}/licenses/NOTICE"} <= names

    site, elsewhere = tmp_path / "site", tmp_path / "elsewhere"
    elsewhere.mkdir()
    offline = ("--no-deps", "--no-index", "--disable-pip-version-check")
    python("-m", "pip", "install", *offline, "--target", site, wheel)
    found = python("-c", "import oarlock; print(oarlock.__file__)", cwd=elsewhere, path=site)
    assert Path(found.strip()).is_relative_to(site)
    printed = python(site / "bin" / "oarlock", "demo", cwd=elsewhere, path=site)
    assert float(re.search(r"Test accuracy: ([\d.]+)%", printed)[1]) >= 96
    assert (elsewhere / "oarlock-demo" / "weights.safetensors").is_file()
