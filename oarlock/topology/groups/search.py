"""Generating sequences from a step, greedily or by beam search.

Each sample has `beam` rows side by side, one for each path that may be live.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from oarlock.base.errors import ConfigError
from oarlock.topology.compiler.running import Context, run_vertices
from oarlock.topology.compiler.values import Value
from oarlock.topology.compiler.vertex import Vertex, upstream
from oarlock.topology.groups.hypotheses import Beams, Generated
from oarlock.topology.groups.picking import picked
from oarlock.topology.groups.step import Step, as_values, remembered
from oarlock.topology.inputs.ragged import Level, Packed, along, poisoned


class _Paths(NamedTuple):
    """`tokens` is [samples, paths, longest], and the others are [samples, paths]."""

    tokens: jax.Array
    lengths: jax.Array
    scores: jax.Array
    exists: jax.Array

    def take(self, at: jax.Array) -> "_Paths":
        return _Paths(*(jnp.take_along_axis(each, along(at, each), axis=1) for each in self))

    def ranking(self, count: int) -> jax.Array:
        """The places of the best, with the earlier of equals first."""
        ranks = jnp.nan_to_num(self.scores, nan=float(np.finfo(np.float32).min))
        places: jax.Array = jax.lax.top_k(jnp.where(self.exists, ranks, -jnp.inf), count)[1]
        return places


class _State(NamedTuple):
    """A search between two steps.

    Attributes:
        best: The best of the finished paths.
        finished: [samples, longest, beam]: the scores of all finished paths, and else -inf.
        floor: The lowest of them so far. Only Paddle's rules read these two.
        broken: Whether a sample has met a NaN.
    """

    time: jax.Array
    memories: dict[str, Packed]
    live: _Paths
    best: _Paths
    finished: jax.Array
    floor: jax.Array
    broken: jax.Array


class Search:
    """A generating step, split at the layer that chooses the word.

    Attributes:
        word: The name of that layer.
    """

    def __init__(self, step: Step, error: Callable[[str], ConfigError]) -> None:
        assert step.generator is not None
        self._step, self._settings = step, step.generator
        self.word = word = _checked_word(step, error)
        self._beam, self._longest = step.generator.beam_size, step.generator.max_num_frames
        self._end = step.vertices[step.generator.eos_layer_name].kind.conf.eos_id

        needed = upstream(step.vertices, [word, *(each.layer for each in step.memories)])
        self._after: dict[str, Vertex] = {}
        for name, vertex in needed.items():
            if name == word or any(source in self._after for source, _ in vertex.sources):
                self._after[name] = vertex
        self._before = {name: each for name, each in needed.items() if name not in self._after}
        (self._chances,) = self._after.pop(word).sources

    def run(self, inputs: Sequence[Value], context: Context) -> dict[str, Value]:
        """The generated value, under the name of the word's layer. It has no gradient."""
        step, beam, count = self._step, self._beam, context.num_samples
        context = context._replace(arrays=jax.lax.stop_gradient(dict(context.arrays)))

        def repeated(held: Packed) -> Packed:
            samples = jnp.repeat(jnp.arange(count), beam)
            room = [level.capacity * beam for level in held.levels]
            return picked(jax.lax.stop_gradient(held), samples, room)

        statics = {
            name: repeated(Packed(inputs[at].data, inputs[at].levels))
            for name, at in step.statics.items()
        }
        first = step.first_memories(inputs, context)
        live = self._no_paths(count, beam)
        start = _State(
            jnp.int32(0),
            {name: repeated(each) for name, each in first.items()},
            live._replace(exists=live.exists.at[:, 0].set(True)),
            self._no_paths(count, self._settings.num_results_per_sample),
            jnp.full((count, self._longest, beam), -jnp.inf, jnp.float32),
            jnp.zeros(count, jnp.float32),
            jnp.zeros(count, bool),
        )
        context = context._replace(num_samples=count * beam)
        end = jax.lax.while_loop(
            lambda state: state.live.exists.any(),
            lambda state: self._advance(state, statics, context.at_step(state.time)),
            start,
        )
        return {self.word: self._result(end)}

    def _no_paths(self, samples: int, count: int) -> _Paths:
        zeros = jnp.zeros((samples, count), jnp.int32)
        tokens = jnp.zeros((samples, count, self._longest), jnp.int32)
        return _Paths(tokens, zeros, zeros.astype(jnp.float32), zeros.astype(bool))

    def _advance(self, state: _State, statics: Mapping[str, Packed], context: Context) -> _State:
        known = as_values({**statics, **state.memories})
        values = run_vertices(self._before, known, context).values
        source, extra = self._chances
        chances = Value(values[source].extras[extra]) if extra else values[source]
        longer, broken = self._extended(state, chances.rows)
        state, places = self._pruned(state._replace(broken=state.broken | broken), longer)

        samples, width = len(places), longer.scores.shape[1] // self._beam
        parents = (jnp.arange(samples)[:, None] * self._beam + places // width).reshape(-1)
        # XLA drops the copies that nothing reads.
        values = {
            name: value if name in statics else _of_parents(value, parents)
            for name, value in values.items()
        }
        values[self.word] = Value(state.live.tokens[:, :, state.time].reshape(-1))
        values = run_vertices(self._after, values, context).values
        memories = {
            each.agent: remembered(values[each.layer], state.memories[each.agent])
            for each in self._step.memories
        }
        return state._replace(time=state.time + 1, memories=memories)

    def _extended(self, state: _State, chances: jax.Array) -> tuple[_Paths, jax.Array]:
        """Each live path with each of its best next words, and which samples met a NaN."""
        samples, beam = state.live.scores.shape
        width = min(beam, chances.shape[1])
        top, words = (each.reshape(samples, -1) for each in jax.lax.top_k(chances, width))
        paths = _Paths(*(jnp.repeat(each, width, axis=1) for each in state.live))
        scores = paths.scores + (jnp.log(top) if self._settings.log_prob else top)
        faulty = state.live.exists & jnp.isnan(chances).any(axis=1).reshape(samples, beam)
        broken, exists = faulty.any(axis=1), paths.exists
        # A greedy search compares no scores, so it goes on whatever they are.
        if beam > 1:
            broken |= (exists & jnp.isnan(scores)).any(axis=1)
            exists &= scores > -jnp.inf
        tokens = paths.tokens.at[:, :, state.time].set(words)
        return _Paths(tokens, paths.lengths + 1, scores, exists & ~broken[:, None]), broken

    def _pruned(self, state: _State, longer: _Paths) -> tuple[_State, jax.Array]:
        """The state after these extensions, and the places among them of its live paths."""
        ends = (longer.tokens[:, :, state.time] == self._end) | (state.time + 1 >= self._longest)
        others = longer._replace(exists=longer.exists & ~ends)
        ended = longer._replace(exists=longer.exists & ends)
        places = others.ranking(self._beam)
        live = others.take(places)
        best = _Paths(*(jnp.concatenate(each, 1) for each in zip(state.best, ended, strict=True)))
        best = best.take(best.ranking(self._settings.num_results_per_sample))
        state = state._replace(live=live, best=best)
        if self._settings.keeps_best_finished:
            # A longer path is never likelier, so no live one can overtake these results.
            done = best.exists[:, -1] & (best.scores[:, -1] >= live.scores[:, 0])
            done &= self._settings.log_prob
        else:
            state, done = self._by_paddles_rules(state, ended)
        return state._replace(live=live._replace(exists=live.exists & ~done[:, None])), places

    def _by_paddles_rules(self, state: _State, ended: _Paths) -> tuple[_State, jax.Array]:
        """Delete the finished paths that are below all live ones, and say which samples stop."""
        beam, live, best = self._beam, state.live, state.best
        worst = jnp.where(live.exists, live.scores, jnp.inf).min(axis=1)
        worst = jnp.where(live.exists.any(axis=1), worst, -jnp.inf)
        best = best._replace(exists=best.exists & ~(best.scores < worst[:, None]))

        # Before the last step, a path has at most one extension that ends.
        scores = jnp.where(ended.exists, ended.scores, -jnp.inf)
        finished = state.finished.at[:, state.time].set(
            scores.reshape(len(scores), beam, -1).max(2)
        )
        finished = jnp.where(finished < worst[:, None, None], -jnp.inf, finished)
        remain = finished > -jnp.inf
        floor = jnp.minimum(state.floor, jnp.where(remain, finished, jnp.inf).min(axis=(1, 2)))
        done = (remain.sum(axis=(1, 2)) >= beam) & (floor >= live.scores[:, 0])
        return state._replace(best=best, finished=finished, floor=floor), done

    def _result(self, state: _State) -> Generated:
        """A sample that met a NaN has one hypothesis, of score NaN and an id that is no word."""
        best, fine = state.best, ~state.broken
        first = jnp.arange(best.lengths.shape[1])[None] == 0
        lengths = jnp.where(fine[:, None], jnp.where(best.exists, best.lengths, 0), first)
        beams = Beams(poisoned(best.tokens, fine), lengths, poisoned(best.scores, fine))
        level = Level(lengths[:, 0], len(lengths) * self._longest, self._longest)
        return Generated(level.from_padded(beams.tokens[:, 0]), levels=(level,), beams=beams)


def _of_parents(value: Value, parents: jax.Array) -> Value:
    """What a layer gave for the path that each new one extends."""

    def pick(array: jax.Array) -> Packed:
        return picked(Packed(array, value.levels), parents)

    main = pick(value.data)
    extras = {
        name: _of_parents(each, parents) if isinstance(each, Value) else pick(each).data
        for name, each in value.extras.items()
    }
    return Value(main.data, extras=extras, levels=main.levels)  # type: ignore[arg-type]


def _checked_word(step: Step, error: Callable[[str], ConfigError]) -> str:
    settings = step.generator
    assert settings is not None
    if step.links:
        raise error(
            "generates, so it can have no sequence as an in-link. Make that a static input."
        )
    if len(step.outputs) != 1 or step.vertices[step.outputs[0]].kind.conf.type != "maxid":
        raise error("generates, so it needs exactly one out-link, from a maxid layer.")
    (word,) = step.outputs
    if step.spec(word).steps:
        raise error(f"chooses one word at each step, but layer {word!r} reads a sequence.")
    end = step.vertices.get(settings.eos_layer_name)
    if not end or end.kind.conf.type != "eos_id" or end.sources != ((word, ""),):
        raise error(f"needs an eos_layer_name that is an eos_id layer of {word!r}.")
    for field in ("beam_size", "max_num_frames", "num_results_per_sample"):
        if getattr(settings, field) < 1:
            raise error(f"has {field} {getattr(settings, field)}, which must be at least 1.")
    return word
