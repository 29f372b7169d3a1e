"""Compiles the kernels into one shared library for each instruction set.

The package's build runs this file before oarlock can be imported, so it imports none of it.
"""

import argparse
import hashlib
import os
import platform
import shlex
import subprocess
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

FOLDER = Path(__file__).parent
SOURCES = FOLDER / "src"

_AVX2 = ("-mavx2", "-mfma")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl")
_X86 = {"avx512_bf16": (*_AVX512, "-mavx512bf16"), "avx512": _AVX512, "avx2": _AVX2}
_ARM: dict[str, tuple[str, ...]] = {"neon": ()}
_BY_MACHINE = {"x86_64": _X86, "aarch64": _ARM, "arm64": _ARM}
FLAGS = (
    *("-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-ffp-contract=fast"),
    *("-fno-exceptions", "-fno-rtti", "-fno-math-errno"),
)


def instruction_sets(machine: str | None = None) -> dict[str, tuple[str, ...]]:
    """The compiler's flags for each instruction set of a type of machine, the quickest first."""
    return dict(_BY_MACHINE.get(machine or platform.machine(), {}))


def digest() -> str:
    """Of the sources. It is part of a library's name, so one from other sources is never loaded."""
    texts = (path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]*")))
    return hashlib.sha256(b"".join(texts)).hexdigest()[:12]


def library_path(instruction_set: str, folder: Path = FOLDER) -> Path:
    """Where the library of today's sources is. With two dots, no tool takes it for a module."""
    return folder / f"{instruction_set}.{digest()}.so"


def headers() -> Path:
    """The folder of XLA's headers, which come with jaxlib."""
    if not ((spec := find_spec("jaxlib")) and spec.origin):
        raise FileNotFoundError("Building the kernels needs jaxlib, for XLA's headers.")
    return Path(spec.origin).parent / "include"


def build(
    instruction_set: str,
    compiler: Sequence[str],
    folder: Path = FOLDER,
    flags: Sequence[str] = (),
) -> Path:
    """Compile one library, and remove those of earlier sources.

    `compiler` is a C compiler's command. The code is C++, but needs none of its runtime.
    """
    path, own_flags = library_path(instruction_set, folder), (_X86 | _ARM)[instruction_set]
    unfinished = path.with_suffix(f".{os.getpid()}.part")
    sources = sorted(SOURCES.glob("*.cc"))
    command = [*compiler, *FLAGS, *own_flags, *flags, "-shared", f"-I{headers()}"]
    subprocess.run([*command, *sources, "-lm", "-o", unfinished], check=True)
    for earlier in folder.glob(f"{instruction_set}.*.so"):
        earlier.unlink()
    return unfinished.replace(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Build those libraries that are out of date.")
    parser.add_argument("sets", nargs="*", default=list(instruction_sets()))
    parser.add_argument("--folder", type=Path, default=FOLDER)
    parser.add_argument("--sanitize", action="store_true", help="with AddressSanitizer")
    options = parser.parse_args()
    extra = ["-fsanitize=address", "-g1"] if options.sanitize else []
    for name in options.sets:
        if not library_path(name, options.folder).exists():
            build(name, shlex.split(os.environ.get("CC", "cc")), options.folder, extra)
