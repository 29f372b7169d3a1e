"""Seeding every random generator of a worker process anew for each sample.

Each worker starts with the same copy of the mapper and imports the same modules, so their
generators would all give the same numbers, in every pass. Seeds that follow from the sample's
position also make a result independent of which worker got it.
"""

import gc
import hashlib
import random
import sys
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from oarlock.base.passes import current_pass
from oarlock.base.rounds import Rounds

_starts = count()


class Seeds(NamedTuple):
    """What the numbers of one start of a set of workers depend on.

    Attributes:
        key: Counts for every generator.
        shared: Counts for a global generator, by its name.
        imported: Counts for the generators that a worker makes as it imports modules.
    """

    key: tuple[Any, ...]
    shared: dict[str, bytes]
    imported: int


def seeds_for(seed: int, rounds: Rounds) -> Seeds:
    """For workers that start now.

    In a pass, they follow from the global generators as those were at its start. Outside one, each
    start draws from these, as the mapper would have done in this process.
    """
    if rounds.generators is None:
        shared = {name: _digest(draw_from(each)) for name, each in global_generators().items()}
        return Seeds((seed,), shared, next(_starts))
    shared = {name: _digest(state) for name, state in rounds.generators.items()}
    return Seeds((seed, current_pass(), rounds.new_place()), shared, 0)


def global_generators() -> dict[str, Any]:
    """The objects behind `random.random`, `np.random.random` and, once imported, `torch.rand`."""
    functions: dict[str, Any] = {"python": random.random, "numpy": np.random.random}
    found = {name: function.__self__ for name, function in functions.items()}
    of_torch = getattr(sys.modules.get("torch"), "default_generator", None)
    return found if of_torch is None else found | {"torch": of_torch}


def generator_types() -> tuple[type, ...]:
    """The classes that hold a random state. NumPy's `Generator` keeps its in a `BitGenerator`."""
    of_torch = getattr(sys.modules.get("torch"), "Generator", None)
    kinds = (random.Random, np.random.RandomState, np.random.BitGenerator)
    return (*kinds, of_torch) if isinstance(of_torch, type) else kinds


def draw_from(generator: Any) -> int:
    """Move a generator on, and give the number that it drew."""
    if isinstance(generator, random.Random):
        return generator.getrandbits(63)
    if isinstance(generator, np.random.RandomState):
        return int(generator.randint(2**63, dtype=np.int64))
    if isinstance(generator, np.random.BitGenerator):
        return int(generator.random_raw())
    draw = sys.modules["torch"].randint(2**62, (), generator=generator, device=generator.device)
    return int(draw)


class Reseeder:
    """The worker's side. `sent` are the generators that came with the mapper."""

    def __init__(self, seeds: Seeds, sent: Sequence[Any]) -> None:
        self._seeds, self._sent = seeds, sent
        self._known: dict[int, tuple[Any, bytes]] = {}
        self._samples = 0

    def seed(self, position: int) -> None:
        """Seed all generators for the sample at this position."""
        place = position.to_bytes(8)
        for generator, key in self._known.values():
            _seed(generator, hashlib.blake2b(place, key=key, digest_size=16).digest())

    def find(self) -> None:
        """Call this before each sample is unpacked, since one that it holds is its own affair."""
        # A mapper may import a module, or make a generator, when it is first called.
        self._samples += 1
        if self._samples > 2:
            return
        seeds, sent = self._seeds, set(map(id, self._sent))
        names = {id(each): name for name, each in global_generators().items()}
        for generator in _all_generators():
            if id(generator) in self._known:
                continue
            origin: Any
            if name := names.get(id(generator)):
                origin = name, seeds.shared.get(name)
            else:
                # Two that were seeded alike, as for an image and its mask, go on agreeing.
                origin = _state(generator), 0 if id(generator) in sent else seeds.imported
            self._known[id(generator)] = generator, _digest((seeds.key, origin))


def _all_generators() -> Iterator[Any]:
    kinds, objects = generator_types(), gc.get_objects()
    if "torch" in sys.modules:
        # The collector tracks neither torch's generators nor a container of nothing else.
        inner = [each for each in gc.get_referents(*objects) if not gc.is_tracked(each)]
        objects += [*inner, *gc.get_referents(*inner), *global_generators().values()]
    wanted = {kind for kind in set(map(type, objects)) if issubclass(kind, kinds)}
    found = [each for each in objects if type(each) in wanted]
    # A RandomState also holds a spare normal number, and so is seeded as a whole.
    legacy = [each for each in found if isinstance(each, np.random.RandomState)]
    owned = set(map(id, gc.get_referents(*legacy)))
    return (g for g in found if id(g) not in owned and not isinstance(g, random.SystemRandom))


def _state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, np.random.BitGenerator):
        return generator.state
    return generator.get_state().numpy()


def _seed(generator: Any, seed: bytes) -> None:
    if isinstance(generator, random.Random):
        generator.seed(int.from_bytes(seed))
    elif isinstance(generator, np.random.RandomState):
        try:
            generator.seed(np.frombuffer(seed, np.uint32))
        except TypeError:
            # Only one on the Mersenne Twister takes a seed.
            kind = getattr(np.random, generator.get_state(legacy=False)["bit_generator"])
            generator.set_state(kind(int.from_bytes(seed)).state)
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(int.from_bytes(seed)).state
    else:
        generator.manual_seed(int.from_bytes(seed[:8]))


def _digest(state: Any) -> bytes:
    return hashlib.blake2b(repr(_plain(state)).encode(), digest_size=32).digest()


def _plain(state: Any) -> Any:
    """In a form that a checkpoint's round trip does not change."""
    if isinstance(state, Mapping):
        return [(name, _plain(state[name])) for name in sorted(state)]
    if isinstance(state, list | tuple):
        return list(map(_plain, state))
    return state.tolist() if isinstance(state, np.ndarray | np.generic) else state
