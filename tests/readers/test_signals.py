"""Readers in a program of their own, which is signalled, killed or left to exit."""

import os
import select
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
IMPORTS = "import itertools, os, signal, threading, time\nfrom oarlock import readers\n"


@contextmanager
def running(*arguments, folder=None):
    """The program, in a process group of its own. Its workers share its output."""
    with subprocess.Popen(
        [sys.executable, "-u", "-W", "error", *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        start_new_session=True,
    ) as child:
        try:
            yield child
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            raise


def rest_of(child):
    """The output ends only when the program and all its workers have."""
    return child.communicate(timeout=60)[0]


def first_line(child):
    assert select.select([child.stdout], [], [], 60)[0]
    return child.stdout.readline()


def test_a_script_needs_no_main_guard_and_runs_once(tmp_path):
    (tmp_path / "helper.py").write_text("def double(n): return 2 * n")
    script = """
from helper import double
print("once")
OFFSET = 1
def mapper(n):
    return double(n) + OFFSET
os.chdir("/")
reader = readers.xmap_readers(mapper, range(3), 1, processes=True)
print(list(reader()))
OFFSET = 2
print(list(reader()))
"""
    (tmp_path / "script.py").write_text(IMPORTS + script)
    with running("script.py", folder=tmp_path) as child:
        assert rest_of(child) == "once\n[1, 3, 5]\n[2, 4, 6]\n"


def test_workers_outlast_signals_to_the_group_from_their_start_on():
    program = """
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda *_: None)
def pester():
    for number in itertools.cycle([signal.SIGINT, signal.SIGTERM]):
        os.killpg(os.getpid(), number)
        time.sleep(0.005)
threading.Thread(target=pester, daemon=True).start()
print(sum(readers.xmap_readers(lambda n: time.sleep(0.02) or n, range(10), 2, processes=True)()))
"""
    with running("-c", IMPORTS + program) as child:
        assert rest_of(child) == "45\n"


@pytest.mark.parametrize("stall", ["time.sleep(600)", "sum(itertools.repeat(0))"])
def test_workers_end_when_the_parent_is_killed(stall):
    if "sum" in stall and sys.platform != "linux":
        pytest.skip("only Linux can end a worker that holds the GIL")
    program = f"""
mapper = lambda n: (os.write(1, b"mapping\\n"), {stall})
next(readers.xmap_readers(mapper, [0], 2, processes=True)())
"""
    with running("-c", IMPORTS + program) as child:
        assert first_line(child) == "mapping\n"
        child.kill()
        assert rest_of(child) == ""


def test_the_interpreter_exits_with_workers_idle_or_stalled():
    program = """
passes = [readers.xmap_readers(time.sleep, [0, wait], 1, processes=True)() for wait in (0, 600)]
for samples in passes:
    next(samples)
"""
    with running("-c", IMPORTS + program) as child:
        assert (rest_of(child), child.returncode) == ("", 0)


def test_a_handler_s_error_interrupts_a_wait_whichever_thread_got_the_signal():
    program = """
class Stop(Exception): pass
def stop(*_): raise Stop
signal.signal(signal.SIGTERM, stop)
def stalled():
    yield 0
    time.sleep(600)
several = [readers.buffered(stalled, 2) for _ in range(3)]
several.append(readers.xmap_readers(abs, stalled, 1, processes=True))
several.append(readers.buffered(readers.xmap_readers(abs, stalled, order=False), 2))
samples = readers.compose(*several)()
next(samples)
start = time.monotonic()
threading.Timer(0.1, lambda: signal.pthread_kill(threading.get_ident(), signal.SIGTERM)).start()
try:
    next(samples)
except Stop:
    print(time.monotonic() - start)
"""
    with running("-c", IMPORTS + program) as child:
        assert float(rest_of(child)) < 4
