"""What an installed oarlock holds, and what importing it does."""

import ast
import os
import pkgutil
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import oarlock
from oarlock import MissingExtraError, cli, compat, parameters, readers, topology
from oarlock.backend.native import library
from oarlock.backend.native.build import instruction_sets
from oarlock.topology import data_type, layer
from oarlock.trainer import handlers
from oarlock.trainer.handlers import plots

ROOT = Path(__file__).resolve().parents[1]
# from_torch imports the modules of this package, and with them torch, when it is called.
ON_USE = "oarlock.topology.functions.pytorch."
FOUND = pkgutil.walk_packages(oarlock.__path__, "oarlock.")
MODULES = [each.name for each in FOUND if not each.name.startswith(ON_USE)]

# Each extra that is for users, and the modules that it brings.
EXTRAS = {
    "caffe": ["h5py", "lmdb", "PIL", "pydot"],
    "equinox": ["equinox"],
    "flax": ["flax"],
    "fsspec": ["fsspec"],
    "images": ["PIL"],
    "onnx": ["onnx", "onnxruntime"],
    "optax": ["optax"],
    "plot": ["matplotlib"],
    "tensorboard": ["tensorboardX"],
    "torch": ["torch"],
}
FOR_DEVELOPERS = {"bench", "docs", "lint", "test", "test-slow"}
OTHERS = ["datasets", "grain", "tensorboard", "transformers"]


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


def test_importing_everything_changes_no_jax_setting_and_loads_no_extra():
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
print(*sys.modules)
"""
    assert "oarlock.trainer.sgd" in MODULES
    *printed, loaded = python("-c", program, *MODULES).splitlines()
    assert printed == ["[]", "[]", "3"]
    assert {*MODULES, "jax"} <= set(loaded.split())
    assert set(loaded.split()) & set(OTHERS).union(*EXTRAS.values()) == set()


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


def test_every_extra_is_known_here():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert set(project["optional-dependencies"]) == set(EXTRAS) | FOR_DEVELOPERS


def written(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content)
    return name


def export_to_onnx():
    model = topology.parse_network(layer.fc(layer.data("x", data_type.dense_vector(1)), 1))
    compat.onnx.export(model, parameters.create(model), "model.onnx")


def read_images():
    written("pictures/cat/one.png", b"\x89PNG")
    list(readers.image_folder("pictures")())


def run_caffe_net(type, settings, listed):
    written("one.png", b"\x89PNG")
    written("list.txt", listed)
    text = f"""layer {{ name: "in" type: "{type}" top: "data" top: "label"
        {settings} {{ source: "list.txt" batch_size: 1 }} }}"""
    compat.caffe.Net(written("net.prototxt", text.encode()), compat.caffe.TEST).forward()


def plot_a_log():
    handlers.History.load(written("log.csv", LOG)).plot()


LOG = b"event,step,pass_id,num_samples,cost\nbatch,1,0,32,0.5\n"
# There is none for optax, which oarlock never imports.
NEEDS = {
    "a pydot graph": ("caffe", lambda: compat.caffe.draw.get_pydot_graph(None, "LR")),
    "an LMDB": ("caffe", lambda: compat.caffe.write_lmdb("records", [])),
    "HDF5 weights": ("caffe", lambda: parameters.load(written("w.h5", b"\x89HDF\r\n\x1a\n"))),
    "HDF5Data": ("caffe", lambda: run_caffe_net("HDF5Data", "hdf5_data_param", b"one.png")),
    "ImageData": ("caffe", lambda: run_caffe_net("ImageData", "image_data_param", b"one.png 0")),
    "from_equinox": ("equinox", lambda: topology.from_equinox(print, None, {})),
    "from_linen": ("flax", lambda: topology.from_linen(print, None, {}, {})),
    "a URL": ("fsspec", lambda: parameters.load("memory://w.npz")),
    "from_nnx": ("flax", lambda: topology.from_nnx(print, None, {})),
    "from_torch": ("torch", lambda: topology.from_torch(print, None, {})),
    "image_folder": ("images", read_images),
    "export": ("onnx", export_to_onnx),
    "History.plot": ("plot", plot_a_log),
    "TensorBoard": ("tensorboard", lambda: handlers.TensorBoard("board")),
}


@pytest.fixture
def without(monkeypatch, tmp_path):
    """Makes an extra's modules impossible to import, and works in an empty folder."""

    def block(extra):
        plots._figure_class.cache_clear()
        for name in [*sys.modules, *EXTRAS[extra]]:
            if name.partition(".")[0] in EXTRAS[extra]:
                monkeypatch.setitem(sys.modules, name, None)

    monkeypatch.chdir(tmp_path)
    return block


@pytest.mark.parametrize("feature", NEEDS)
def test_a_feature_names_the_extra_that_it_lacks(feature, without):
    extra, use = NEEDS[feature]
    without(extra)
    with pytest.raises(MissingExtraError, match=f"extra '{extra}'"):
        use()


def test_the_command_names_a_missing_extra_in_one_line(without, capsys):
    without("plot")
    assert cli.main(["plot", written("log.csv", LOG)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "extra 'plot'" in line


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    # With no flag, build makes the wheel from a source archive, which checks that too.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OARLOCK_KERNELS", library.in_use())
        python("-m", "build", "--no-isolation", "--skip-dependency-check", "--outdir", folder)
    (found,) = folder.glob("*.whl")
    return found


@pytest.fixture(scope="module")
def site(wheel, tmp_path_factory):
    """The folder that the wheel is installed in."""
    folder = tmp_path_factory.mktemp("site")
    offline = ("--no-deps", "--no-index", "--disable-pip-version-check")
    python("-m", "pip", "install", *offline, "--target", folder, wheel)
    found = python("-c", "import oarlock; print(oarlock.__file__)", cwd=wheel.parent, path=folder)
    assert Path(found.strip()).is_relative_to(folder)
    return folder


def required_by(distribution, extras):
    """What a distribution requires here, with those extras."""
    return [
        each
        for each in map(Requirement, distribution.requires or [])
        if not each.marker or any(each.marker.evaluate({"extra": e}) for e in ["", *extras])
    ]


def installed_with(distribution, extras):
    """The names of all that pip would install for it."""
    seen, waiting = set(), required_by(distribution, extras)
    while waiting:
        each = waiting.pop()
        if (key := (canonicalize_name(each.name), *sorted(each.extras))) not in seen:
            seen.add(key)
            waiting += required_by(metadata.distribution(each.name), each.extras)
    return {name for name, *_ in seen}


def named_in_errors():
    """Each (package, extra) that the source gives to MissingExtraError.of in so many words."""
    for path in (ROOT / "oarlock").rglob("*.py"):
        if "MissingExtraError.of" in (text := path.read_text(encoding="utf-8")):
            for node in ast.walk(ast.parse(text)):
                if isinstance(node, ast.Call) and ast.unparse(node.func) == "MissingExtraError.of":
                    names = tuple(getattr(each, "value", None) for each in node.args[1:])
                    if all(names):
                        yield names


@pytest.mark.slow
def test_a_built_wheel_is_whole_and_runs_the_demo(wheel, site, tmp_path):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    patterns = ("*.py", "*.pyi", "*.proto", "py.typed", "digits.csv.gz", "digits.LICENSE")
    for pattern in patterns:
        needed = {each.relative_to(ROOT).as_posix() for each in (ROOT / "oarlock").rglob(pattern)}
        assert needed and needed <= names, pattern
    info = f"oarlock-{oarlock.__version__}.dist-info"
    assert {name.split("/")[0] for name in names} == {"oarlock", info}
    assert {f"{info}/licenses/LICENSE", f"{info}/licenses/NOTICE"} <= names

    if (kernels := library.in_use()) != library.PLAIN:
        assert re.search(r"-py3-none-(linux|macosx)_\w+\.whl$", wheel.name)
        assert sum(name.endswith(".so") for name in names) == 1
        told = python(site / "bin" / "oarlock", "inspect", cwd=tmp_path, path=site)
        assert f"kernels: native, for {kernels}" in told

    printed = python(site / "bin" / "oarlock", "demo", cwd=tmp_path, path=site)
    assert float(re.search(r"Test accuracy: ([\d.]+)%", printed)[1]) >= 96
    assert (tmp_path / "oarlock-demo" / "weights.safetensors").is_file()


@pytest.mark.slow
@pytest.mark.skipif(not instruction_sets(), reason="this type of machine has no kernels")
@pytest.mark.skipif(bool(find_spec("ziglang")), reason="Zig would build the kernels")
def test_with_no_compiler_zig_is_asked_for_and_a_failed_build_still_gives_a_wheel(
    tmp_path, monkeypatch
):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.delenv("OARLOCK_KERNELS", raising=False)
    asks = "from hatchling.build import *; print(get_requires_for_build_wheel())"
    assert not shutil.which("g++") or "ziglang" not in python("-c", asks)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "ziglang" in python("-c", asks)
    python("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path)
    (built,) = tmp_path.glob("*-py3-none-any.whl")
    shutil.unpack_archive(built, tmp_path, "zip")
    told = python("-m", "oarlock", "inspect", cwd=tmp_path, path=tmp_path)
    assert "kernels: XLA's, since the native ones are not built" in told


@pytest.mark.slow
def test_the_wheel_declares_each_extra_that_an_error_names(site, without):
    (installed,) = metadata.distributions(name="oarlock", path=[str(site)])
    named = set(named_in_errors())
    assert ("matplotlib", "plot") in named
    for extra, use in NEEDS.values():
        without(extra)
        with pytest.raises(MissingExtraError) as caught:
            use()
        found = re.search(r"extra '(.+)', or run: pip install (.+)", str(caught.value))
        named.add(found.group(2, 1))
    for package, extra in named:
        assert extra in installed.metadata.get_all("Provides-Extra")
        brought = {canonicalize_name(each.name) for each in required_by(installed, [extra])}
        assert canonicalize_name(package) in brought, extra


@pytest.mark.slow
def test_each_extra_works_from_the_wheel_with_what_it_declares(site, tmp_path):
    (installed,) = metadata.distributions(name="oarlock", path=[str(site)])
    # `make bench` installs optree, which torch then finds by its metadata and insists on.
    declared = installed_with(installed, EXTRAS) | {"oarlock", "optree"}
    absent = [
        module
        for module, names in metadata.packages_distributions().items()
        if not declared & set(map(canonicalize_name, names))
        and module not in sys.stdlib_module_names
    ]
    assert {"pytest", "tensorboard"} <= set(absent)
    # -P keeps the script's own folder off the path.
    printed = python("-P", ROOT / "tests" / "use_each_extra.py", *absent, cwd=tmp_path, path=site)
    assert sorted(re.findall(r"^used (\w+)$", printed, re.MULTILINE)) == sorted(EXTRAS)
