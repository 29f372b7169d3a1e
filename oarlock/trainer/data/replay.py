"""Opening a pass, and for a resumed one finding its place in the data again."""

import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, islice
from typing import Any, NamedTuple

from oarlock.base.errors import CheckpointError
from oarlock.base.passes import reading_pass
from oarlock.base.ranks import rank, world_size
from oarlock.base.rounds import OUTSIDE, Rounds
from oarlock.distributed.processes import WORLD
from oarlock.readers.foreign import generators_of, has_workers_waiting, is_torch_loader
from oarlock.readers.protocol import ReadyBatches, reading
from oarlock.readers.seeking import from_item, has_method
from oarlock.trainer.data.cursor import Cursor, Phase, Trace, checksum
from oarlock.trainer.data.draws import Draws
from oarlock.trainer.data.feeder import Feeder, HostBatch
from oarlock.trainer.data.generators import drawn_since, random_state, set_random_state
from oarlock.trainer.data.global_batch import GlobalBatchFeeder
from oarlock.trainer.data.loader_state import Bookmarks

Source = Callable[[], Iterable[Any]]

_READER = "train_data_reader"


class _Open(NamedTuple):
    """A pass that is being read. `loader` is what the reader returned."""

    loader: object
    batches: Iterator[HostBatch]
    bookmarks: Bookmarks
    rounds: Rounds


@contextmanager
def pass_batches(cursor: Cursor, reader: Source, feeder: Feeder) -> Iterator[Iterator[HostBatch]]:
    """The batches of a pass from `cursor` on. Those before it are skipped and checked."""
    trace = cursor.trace
    # Handlers run inside this block. No replay would repeat what they read, so it is no round.
    with reading_pass(cursor.reader_pass), OUTSIDE.entered(), ExitStack() as stack:
        if trace is None:
            rounds = Rounds(random_state())
            with rounds.entered():
                items = stack.enter_context(reading(reader, _READER))
            yield rounds.reading(feeder.batches(items, _source(cursor)))
            return
        # A process that has no record of its own gets the root's, which is of another reader.
        is_recorded = trace.draws is not None and trace.draws["rank"] == rank()
        cursor.draws = draws = Draws(**trace.draws) if is_recorded else Draws()
        trace.draws, threads = vars(draws), threading.enumerate()
        if not cursor.batches:
            trace.fresh_rounds = True
            trace.random_at_start, trace.fingerprint = random_state(), _fingerprint(reader)
            opened = stack.enter_context(_opened(cursor, trace, reader, feeder))
            draws.note_threads(threads)
            yield _noted(cursor, trace, opened)
            return

        _expect(cursor, trace.fingerprint in (None, _fingerprint(reader) or trace.fingerprint))
        if cursor.phase is Phase.TRAINING:
            draws.require_repeatable(cursor.origin)
        elif draws.jumps is None:
            cursor.origin = None
        shortcut = None
        if not _draws_steadily(draws, feeder):
            shortcut = _from_bookmark(cursor, trace, reader, feeder, stack)
            shortcut = shortcut or _by_seeking(cursor, trace, reader, feeder, stack)
        opened = shortcut or _replayed(cursor, trace, draws, reader, feeder, stack)
        if cursor.phase is not Phase.TRAINING:
            _expect(cursor, next(opened.batches, None) is None)
            set_random_state(trace.random_now, cursor.generators)
            yield iter(())
            return
        batches = _noted(cursor, trace, opened)
        # Asking for one more than there is lets a sampler do what it does at its end.
        ahead = list(islice(batches, trace.ahead + trace.exhausted))
        if is_recorded:
            kept = draws.settled(trace.random_at_start, trace.random_now, cursor.generators)
        else:
            draws.note_threads(threads)
            draws.note(cursor.batches, trace.random_at_start, random_state(cursor.generators))
            # With no record, a generator that the reader draws from is taken to be its own. A
            # test loader may have drawn from those of a torch loader too.
            drawn = set(drawn_since(trace.random_at_start))
            if is_torch_loader(opened.loader):
                drawn.discard("torch")
            kept = {name: state for name, state in trace.random_now.items() if name not in drawn}
        set_random_state(kept, cursor.generators)
        yield chain(ahead, batches)


def replay_earlier_passes(cursor: Cursor, first_state: Any, reader: Source) -> None:
    """Read the passes before `cursor` in full, for a reader that carries state between them."""
    set_random_state(first_state)
    fresh = cursor.trace is None or cursor.trace.fresh_rounds
    for number in range(cursor.reader_pass - cursor.pass_id, cursor.reader_pass):
        rounds = Rounds(random_state(), fresh=fresh)
        with reading_pass(number), rounds.entered(), reading(reader, _READER) as items:
            deque(items, maxlen=0)


def check_data(cursor: Cursor, reader: Source, feeder: Feeder) -> None:
    """For a pass that will not be trained on: see that the reader still gives its batches."""
    if cursor.origin:
        with pass_batches(cursor, reader, feeder):
            pass
    if cursor.trace:
        set_random_state(cursor.trace.random_now, cursor.generators)


@contextmanager
def _opened(
    cursor: Cursor,
    trace: Trace,
    reader: Source,
    feeder: Feeder,
    skipped: int = 0,
    bookmark: Any = None,
) -> Iterator[_Open]:
    """Start reading, from `bookmark` if there is one. `skipped` items count as read."""
    bookmarks, rounds = Bookmarks(bookmark), _rounds(trace)
    with ExitStack() as stack:
        with rounds.entered():
            loader = _loader(cursor, trace, reader, bookmarks)
            # Calling the reader may have imported torch.
            rounds.generators = trace.random_at_start
            items = stack.enter_context(reading(lambda: loader, _READER))
            bookmarks.offer(items.source if isinstance(items, ReadyBatches) else items, lasts=False)
        batches = feeder.batches(items, _source(cursor), skipped)
        yield _Open(loader, rounds.reading(batches), bookmarks, rounds)


def _rounds(trace: Trace) -> Rounds:
    """For one reading of the pass from its start."""
    return Rounds(trace.random_at_start, fresh=trace.fresh_rounds)


def _loader(cursor: Cursor, trace: Trace, reader: Source, bookmarks: Bookmarks) -> Any:
    """Call the reader, and put the generators where they were at the start of the pass."""
    bookmarks.offer(reader, lasts=True)
    loader = reader()
    cursor.generators = generators_of(loader)
    if cursor.batches:
        # The global generators have been set already, and the reader may have drawn from them.
        start = trace.random_at_start | random_state()
        if trace.warm and not has_workers_waiting(loader):
            iter(loader)
        set_random_state(start, cursor.generators)
    else:
        trace.random_at_start = random_state(cursor.generators) | trace.random_at_start
        trace.warm = has_workers_waiting(loader)
    bookmarks.offer(loader, lasts=True)
    return loader


def _noted(cursor: Cursor, trace: Trace, opened: _Open) -> Iterator[HostBatch]:
    """The further batches, with what a checkpoint needs to know of their reading."""
    trace.exhausted, bookmark = False, opened.bookmarks.take_if_due()
    for batch in opened.batches:
        if bookmark is not None:
            cursor.bookmarks[batch.end] = bookmark
        trace.starts = opened.rounds.starts
        yield batch
        bookmark = opened.bookmarks.take_if_due()
    trace.exhausted = True


def _draws_steadily(draws: Draws, feeder: Feeder) -> bool:
    """Then only a replay gives the same numbers. All processes must take the same way."""
    if isinstance(feeder, GlobalBatchFeeder):
        return any(WORLD.all_gather("a resume", bool(draws.steady)))
    return bool(draws.steady)


def _from_bookmark(
    cursor: Cursor, trace: Trace, reader: Source, feeder: Feeder, stack: ExitStack
) -> _Open | None:
    """The pass after its last trained batch, if the loader's own state leads to the same.

    No state covers the global generators, so with a loader that draws from them it does not count.
    """
    if trace.bookmark is None or cursor.regrouped:
        return None
    state, batches, items, so_far = trace.bookmark
    set_random_state(trace.random_at_start)
    with ExitStack() as attempt:
        opened = attempt.enter_context(_opened(cursor, trace, reader, feeder, items, state))
        before, seen = random_state(), Trace(so_far)
        for batch in (
            islice(opened.batches, cursor.batches - batches) if opened.bookmarks.found else ()
        ):
            seen.add(batch)
        exact = seen.checksum == trace.checksum and not drawn_since(before)
        exact = exact and _missed_no_round(trace, opened)
        if exact:
            stack.push(attempt.pop_all())
        else:
            opened.bookmarks.undo()
        opened.bookmarks.started()
    return opened if exact else None


def _by_seeking(
    cursor: Cursor, trace: Trace, reader: Source, feeder: Feeder, stack: ExitStack
) -> _Open | None:
    """The pass after its last trained batch, if the reader can seek there."""
    if not _can_seek(cursor, trace, reader, feeder):
        return None
    set_random_state(trace.random_at_start)
    offset = trace.last_start
    with ExitStack() as attempt:
        rest = from_item(reader, offset)
        opened = attempt.enter_context(_opened(cursor, trace, rest, feeder, offset))
        # The last batch is read again, both to check it and because it sets the next one's shape.
        last = next(opened.batches, None)
        same = last is not None and checksum(last) == trace.last
        # A reader of the user's may have skipped rounds of a random one. All processes must agree.
        if world_size() == 1 and not _missed_no_round(trace, opened):
            return None
        if world_size() > 1 and not same and trace.starts > 1:
            return None
        _expect(cursor, same)
        stack.push(attempt.pop_all())
    return opened


def _missed_no_round(trace: Trace, opened: _Open) -> bool:
    """Whether a shortcut into the pass started every random reader that the run had started."""
    return opened.rounds.starts == trace.starts


def _replayed(
    cursor: Cursor, trace: Trace, draws: Draws, reader: Source, feeder: Feeder, stack: ExitStack
) -> _Open:
    """The pass after its last trained batch, read again from its start."""
    set_random_state(trace.random_at_start)
    opened = stack.enter_context(_opened(cursor, trace, reader, feeder))
    opened = opened._replace(batches=draws.repeating(opened.batches, cursor.generators))
    seen = Trace()
    for batch in islice(opened.batches, cursor.batches):
        seen.add(batch)
    _expect(cursor, seen.checksum == trace.checksum)
    return opened


def _can_seek(cursor: Cursor, trace: Trace, reader: Source, feeder: Feeder) -> bool:
    """Check the first batch. If reading it draws global random numbers, only a replay is exact."""
    if cursor.batches < 2 or not has_method(reader, "starting_at"):
        return False
    set_random_state(trace.random_at_start)
    with _rounds(trace).entered(), reading(reader, _READER) as items:
        _expect(cursor, checksum(next(feeder.batches(items, _source(cursor)))) == trace.first)
    return not drawn_since(trace.random_at_start)


def _source(cursor: Cursor) -> str:
    return f"pass {cursor.pass_id} of the training data"


def _fingerprint(reader: Any) -> str | None:
    return str(reader.fingerprint()) if has_method(reader, "fingerprint") else None


def _expect(cursor: Cursor, same: bool) -> None:
    if cursor.origin and cursor.regrouped and not same:
        warnings.warn(
            f"{cursor.origin} is from another number of processes, and the batches of pass "
            f"{cursor.pass_id} now differ. That pass goes on after its first {cursor.batches} "
            "batch(es), so it may repeat or miss samples.",
            stacklevel=1,
        )
        cursor.origin = None
    if cursor.origin and not same:
        raise CheckpointError(
            f"The data of pass {cursor.pass_id} differs from what {cursor.origin} was trained "
            f"on in that pass's first {cursor.batches} batch(es). If the reader carries state "
            "from pass to pass, as one that shuffles a list in place does, start the script again "
            "with Checkpoints(folder, replay_all=True), which works if nothing else draws from a "
            "global generator that it uses. A mapper on threads must take its random numbers from "
            "an argument `rng`. To go on regardless, pass "
            "check_data=False. For a new run use another folder, and a new pool: this one now "
            "holds the checkpoint's weights."
        )
