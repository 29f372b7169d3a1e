"""Opening a pass, and for a resumed one finding its place in the data again."""

import random
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

import numpy as np

from oarlock.base.errors import CheckpointError
from oarlock.base.passes import reading_pass
from oarlock.readers.protocol import reading
from oarlock.readers.seeking import from_item, has_method
from oarlock.trainer.feeder import Fed, Feeder
from oarlock.trainer.position import Phase, Position, Trace, checksum

Source = Callable[[], Iterable[Any]]

_READER = "train_data_reader"


@contextmanager
def pass_batches(position: Position, reader: Source, feeder: Feeder) -> Iterator[Iterator[Fed]]:
    """The batches of a pass from `position` on. Those before it are skipped and checked."""
    trace, source = position.trace, f"pass {position.pass_id} of the training data"
    with reading_pass(position.reader_pass):
        if trace is None or not position.batches:
            if trace:
                trace.random_at_start, trace.fingerprint = random_state(), _fingerprint(reader)
            with reading(reader, _READER) as items:
                yield feeder.batches(items, source)
            return

        _expect(position, trace.fingerprint in (None, _fingerprint(reader) or trace.fingerprint))
        seeks = _can_seek(position, trace, reader, feeder, source)
        # The last batch is read again, both to check it and because it sets the next one's shape.
        offset, skip = (trace.last_start, 1) if seeks else (0, position.batches)
        set_random_state(trace.random_at_start)
        with reading(from_item(reader, offset), _READER) as items:
            batches, seen = feeder.batches(items, source, offset), Trace()
            for fed in islice(batches, skip):
                seen.add(fed)
            _expect(position, seen.last == trace.last if seeks else seen.checksum == trace.checksum)
            if position.phase is not Phase.TRAINING:
                _expect(position, next(batches, None) is None)
                set_random_state(trace.random_now)
                yield iter(())
                return
            ahead = list(islice(batches, trace.ahead))
            # A generator that the reader draws from is now where it belongs. Others are put there.
            set_random_state({name: trace.random_now[name] for name in _undrawn(trace)})
            yield chain(ahead, batches)


def replay_earlier_passes(position: Position, first_state: Any, reader: Source) -> None:
    """Read the passes before `position` in full, for a reader that carries state between them."""
    set_random_state(first_state)
    for number in range(position.reader_pass - position.pass_id, position.reader_pass):
        with reading_pass(number), reading(reader, _READER) as items:
            deque(items, maxlen=0)


def check_data(position: Position, reader: Source, feeder: Feeder) -> None:
    """For a pass that will not be trained on: see that the reader still gives its batches."""
    if position.origin:
        with pass_batches(position, reader, feeder):
            pass
    if position.trace:
        set_random_state(position.trace.random_now)


def random_state() -> dict[str, Any]:
    """The states of Python's and NumPy's global generators, which plain readers shuffle with."""
    return {"python": random.getstate(), "numpy": np.random.get_state(legacy=False)}


def set_random_state(state: dict[str, Any]) -> None:
    """Set those generators that `state` has."""
    if "python" in state:
        random.setstate(state["python"])
    kind = np.random.get_state(legacy=False)["bit_generator"]
    if "numpy" in state and state["numpy"]["bit_generator"] == kind:
        np.random.set_state(state["numpy"])


def _can_seek(
    position: Position, trace: Trace, reader: Source, feeder: Feeder, source: str
) -> bool:
    """Check the first batch. If reading it draws global random numbers, only a replay is exact."""
    if position.batches < 2 or not has_method(reader, "starting_at"):
        return False
    set_random_state(trace.random_at_start)
    with reading(reader, _READER) as items:
        _expect(position, checksum(next(feeder.batches(items, source))) == trace.first)
    return len(_undrawn(trace)) == len(trace.random_at_start)


def _undrawn(trace: Trace) -> list[str]:
    return [name for name, now in random_state().items() if _same(now, trace.random_at_start[name])]


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(_same(first[k], second[k]) for k in first)
    return bool(np.array_equal(first, second) if isinstance(first, np.ndarray) else first == second)


def _fingerprint(reader: Any) -> str | None:
    return str(reader.fingerprint()) if has_method(reader, "fingerprint") else None


def _expect(position: Position, same: bool) -> None:
    if position.origin and position.regrouped and not same:
        warnings.warn(
            f"{position.origin} is from another number of processes, and the batches of pass "
            f"{position.pass_id} now differ. That pass goes on after its first {position.batches} "
            "batch(es), so it may repeat or miss samples.",
            stacklevel=1,
        )
        position.origin = None
    if position.origin and not same:
        raise CheckpointError(
            f"The data of pass {position.pass_id} differs from what {position.origin} was trained "
            f"on in that pass's first {position.batches} batch(es). If the reader carries state "
            "from pass to pass, as one that shuffles a list in place does, start the script again "
            "with Checkpoints(folder, replay_all=True). To go on regardless, pass "
            "check_data=False. For a new run use another folder, and a new pool: this one now "
            "holds the checkpoint's weights."
        )
