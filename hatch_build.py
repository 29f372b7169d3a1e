"""Builds the CPU kernels when a wheel is made, or oarlock is installed from its source.

A failure is only a warning, since XLA can run every model. docs/installing.md has the rules.
"""

import os
import platform
import runpy
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

NATIVE = "oarlock/backend/native"
BUILD = runpy.run_path(str(Path(__file__).parent / NATIVE / "build.py"))
# XLA runs a kernel that was built with older headers than its own, but not with newer ones.
HEADERS = ["jaxlib==0.10.0; python_version < '3.15'", "jaxlib; python_version >= '3.15'"]
ZIG = "ziglang==0.17.0"


def instruction_sets():
    asked = os.environ.get("OARLOCK_KERNELS")
    return [each for each in BUILD["instruction_sets"]() if not asked or each == asked]


@cache
def machines_compiler():
    """The first that works. Debian's gcc, for one, compiles no C++ without another package."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "probe.cc")
        source.write_text("#include <string.h>\ninline int probe = 0;\n", encoding="utf-8")
        for command in filter(None, [shlex.split(os.environ.get("CC", "")), ["cc"], ["clang"]]):
            arguments = [*BUILD["FLAGS"], "-shared", source, "-o", Path(folder, "probe.so")]
            try:
                subprocess.run([*command, *arguments], check=True, capture_output=True)
            except (OSError, subprocess.CalledProcessError):
                continue
            return command
    return None


def zig(machine=None):
    """With no target, it would use every instruction of the processor that builds."""
    machine = (machine or platform.machine()).replace("arm64", "aarch64")
    system = "macos" if sys.platform == "darwin" else "linux-gnu.2.27"
    return [sys.executable, "-m", "ziglang", "cc", "-target", f"{machine}-{system}", "-s"]


class KernelsHook(BuildHookInterface):
    def dependencies(self):
        if not instruction_sets():
            return []
        return HEADERS if machines_compiler() else [*HEADERS, ZIG]

    def initialize(self, version, build_data):
        self._built = tempfile.TemporaryDirectory()
        is_editable = version == "editable"
        folder = Path(self.root, NATIVE) if is_editable else Path(self._built.name)
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            found = threads.map(lambda each: self._library(each, folder), instruction_sets())
            libraries = {str(path): f"{NATIVE}/{path.name}" for path in found if path}
        if libraries and not is_editable:
            # The libraries do not use Python, so one wheel serves all of its versions.
            system = self.build_config.builder.get_best_matching_tag().split("-")[-1]
            build_data.update(pure_python=False, tag=f"py3-none-{system}")
            build_data["force_include"].update(libraries)

    def finalize(self, version, build_data, artifact_path):
        self._built.cleanup()

    def _library(self, instruction_set, folder):
        if (path := BUILD["library_path"](instruction_set, folder)).exists():
            return path
        try:
            return BUILD["build"](instruction_set, machines_compiler() or zig(), folder)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"oarlock's {instruction_set} kernels were not built: {error}")
            return None
