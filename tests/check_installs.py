"""Installs oarlock as users do, outside the checkout, and uses it. Run `make test-install`.

For each Python it tries the wheel with the lowest and the highest versions that pyproject.toml
allows, and then the git URL, which has what is committed. It needs the network, and uv.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
DECLARED = PROJECT["optional-dependencies"]
FOR_DEVELOPERS = {"bench", "docs", "lint", "test", "test-slow"}
EXTRAS = sorted(set(DECLARED) - FOR_DEVELOPERS)
RESOLUTIONS = {"lowest": "lowest-direct", "highest": "highest"}
UV = [sys.executable, "-m", "uv"]


class Failure(Exception):
    pass


def supported_pythons():
    """The oldest and the newest that the classifiers name."""
    named = re.findall(r"Python :: (3\.\d+)", " ".join(PROJECT["classifiers"]))
    return named[:1] + named[-1:]


def name_of(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower()


def groups_of(extras):
    """An extra that bounds JAX goes alone, or it would hide the other versions from the rest."""
    alone = [each for each in extras if "jax" in map(name_of, DECLARED[each])]
    together = [each for each in extras if each not in alone]
    return [group for group in [together, *([each] for each in alone)] if group]


def run(*command, cwd, **variables):
    inherited = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env={**inherited, "OARLOCK_COMPILE_CACHE": "off", **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if done.returncode:
        raise Failure(f"$ {' '.join(done.args)}\n{done.stdout}")
    return done.stdout


class Environment:
    """A virtual environment, in which each command runs in an empty folder."""

    def __init__(self, python, folder):
        self.folder, self.bin = folder, folder / "venv" / "bin"
        self.kernels = None
        run(*UV, "venv", "--python", python, folder / "venv", cwd=folder)

    def run(self, program, *arguments, **variables):
        with tempfile.TemporaryDirectory(dir=self.folder) as empty:
            return run(self.bin / program, *arguments, cwd=empty, **variables)

    def uv_pip(self, command, *arguments):
        python = ("--python", self.bin / "python")
        return run(*UV, "pip", command, *python, *arguments, cwd=self.folder)

    def install(self, wheel, resolution, extras):
        """Leave just these extras in it, and return the versions of all that oarlock names."""
        # uv takes the lowest versions only of the requirements that it is given itself.
        wanted = [*PROJECT["dependencies"], *(each for name in extras for each in DECLARED[name])]
        options = ["--exact", "--upgrade", "--only-binary", ":all:"]
        options += ["--resolution", RESOLUTIONS[resolution]]
        self.uv_pip("install", *options, f"{wheel}[{','.join(extras)}]".removesuffix("[]"), *wanted)
        names = set(map(name_of, wanted))
        listed = re.findall(r"^\S+==\S+$", self.uv_pip("freeze"), re.MULTILINE)
        return " ".join(each for each in listed if name_of(each) in names)

    def run_demo(self):
        told = self.run("oarlock", "inspect")
        if not (native := re.search(r"kernels: native, for (\w+)", told)):
            raise Failure(f"The native kernels are not in use.\n{told}")
        self.kernels = native[1]
        printed = self.run("oarlock", "demo")
        accuracy = re.search(r"Test accuracy: ([\d.]+)%", printed)
        if not accuracy or float(accuracy[1]) < 96:
            raise Failure(f"The demo did not learn.\n{printed}")
        return f"{told.splitlines()[0]}, {native[0]}. {accuracy[0]}"

    def check_wheel(self, wheel, resolution, extras):
        print("   ", self.install(wheel, resolution, extras), flush=True)
        if not extras:
            return self.run_demo()
        printed = self.run("python", "-P", ROOT / "tests" / "use_each_extra.py", "--only", *extras)
        return ", ".join(re.findall(r"^used \w+$", printed, re.MULTILINE))

    def check_git_url(self):
        self.uv_pip("uninstall", "oarlock")
        self.uv_pip("install", "pip")
        # The wheel has shown that all instruction sets build, so one is enough here.
        only = {"OARLOCK_KERNELS": self.kernels} if self.kernels else {}
        self.run("python", "-m", "pip", "install", f"git+{ROOT.as_uri()}", **only)
        return self.run_demo()


def passes(title, check, *arguments):
    print(title, flush=True)
    try:
        print("    ok:", check(*arguments), flush=True)
    except Failure as failure:
        print("    FAILED:", failure, flush=True)
        return False
    return True


def check_python(python, wheel, options, folder):
    environment = Environment(python, folder)
    version = environment.run("python", "--version").strip()
    for resolution in (each for each in RESOLUTIONS if each in options.installs):
        for extras in [*groups_of(options.extras), []]:
            title = f"{version}, the wheel, {resolution} versions, extras: {extras or 'none'}"
            yield passes(title, environment.check_wheel, wheel, resolution, extras)
    if "git" in options.installs:
        yield passes(f"{version}, the git URL, with pip", environment.check_git_url)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    installs = [*RESOLUTIONS, "git"]
    parser.add_argument(
        "--pythons", nargs="+", default=supported_pythons(), help="versions, or interpreters' paths"
    )
    parser.add_argument("--installs", nargs="+", choices=installs, default=installs)
    parser.add_argument("--extras", nargs="*", choices=EXTRAS, default=EXTRAS)
    parser.add_argument("--wheel", type=Path, help="one that is built already")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory(prefix="oarlock-installs-") as folder:
        if options.wheel is None:
            print("Building the wheel.", flush=True)
            run(*UV, "build", "--python", options.pythons[0], "-o", folder, ROOT, cwd=folder)
        wheel = options.wheel.resolve() if options.wheel else next(Path(folder).glob("*.whl"))
        results = []
        for python in options.pythons:
            with tempfile.TemporaryDirectory(dir=folder) as own:
                results += check_python(python, wheel, options, Path(own))
    print(f"{results.count(True)} passed, {results.count(False)} failed")
    return not all(results)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Failure as failure:
        sys.exit(str(failure))
