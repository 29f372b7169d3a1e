"""A training script for the tests to signal: `child.py FOLDER MODE`. It says when it is ready."""

import signal
import sys
import time

from oarlock import readers
from oarlock.trainer import Checkpoints, EndIteration
from tests.trainer.checkpoints.runs import plain_generator, run

folder, mode = sys.argv[1:]
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGTERM, signal.SIG_DFL)


def ready_for(seconds):
    print("ready", flush=True)
    time.sleep(seconds)


def source():
    for at, sample in enumerate(plain_generator()):
        if mode.startswith("stalled") and (readers.current_pass(), at) == (1, 13):
            ready_for(600)
        yield sample


def handler(event):
    if isinstance(event, EndIteration) and event.step == 9:
        if mode == "busy":
            print("ready", flush=True)
            sys.stdin.readline()
        elif mode == "stuck":
            ready_for(600)


reader = readers.buffered(source, 1) if mode == "stalled thread" else source
run(reader, Checkpoints(folder, every=4), [handler])
print("finished")
