"""Running a step along sequences.

All samples take every step together. One that has ended takes its own last step again, and an
empty one takes those of a neighbour. Nothing reads the results, and as they are real steps they
are finite, so their zero gradient stays zero.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from oarlock.topology.compiler.running import Context, run_vertices
from oarlock.topology.compiler.values import Value
from oarlock.topology.compiler.vertex import Vertex, upstream
from oarlock.topology.groups.hypotheses import Generated
from oarlock.topology.groups.picking import picked
from oarlock.topology.groups.step import Agent, Step, as_values, remembered
from oarlock.topology.inputs.ragged import Level, Packed, along, poisoned


class Loop:
    """A step, split into what must run in the loop and what can run after it on all rows at once.

    The second part is usually the widest: the scores of a whole vocabulary.
    """

    def __init__(self, step: Step) -> None:
        self._step = step
        needed = upstream(step.vertices, [*step.outputs, *(each.layer for each in step.memories)])
        bound = [name for name, vertex in needed.items() if not _can_wait(vertex)]
        self._inside = upstream(needed, [*bound, *(each.layer for each in step.memories)])
        self._after = {name: vertex for name, vertex in needed.items() if name not in self._inside}
        read = [source for vertex in self._after.values() for source, _ in vertex.sources]
        self._kept = [name for name in self._inside if name in (*step.outputs, *read)]

    def run(self, inputs: Sequence[Value], context: Context) -> dict[str, Value]:
        """The gathered outputs, by inner layer."""
        step = self._step
        level = inputs[next(iter(step.links.values()))].levels[0]

        def guarded(array: jax.Array) -> jax.Array:
            # With only empty sequences there is no real step to take.
            return jnp.where(level.lengths.any(), array, jax.lax.stop_gradient(array))

        context = context._replace(arrays=jax.tree.map(guarded, dict(context.arrays)))
        inputs = [Value(guarded(each.data), levels=each.levels) for each in inputs]
        stacked = self._scan(inputs, level, context)

        values, nested = {}, {}
        for name, arrays in stacked.items():
            if step.spec(name).steps:
                nested[name] = self._nested(name, arrays, inputs, level)
            else:
                values[name] = _value(jax.tree.map(lambda a: self._rows(a, level), arrays))
        after = context._replace(num_samples=level.capacity)
        values = run_vertices(self._after, values, after).values

        gathered = {}
        for name in step.outputs:
            value = nested[name] if name in nested else replace(values[name], levels=(level,))
            gathered[name] = replace(value.map_rows(value.levels[-1].repadded), extras={})
        return gathered

    def _scan(self, inputs: Sequence[Value], level: Level, context: Context) -> dict[str, Any]:
        """The arrays of the layers that are kept, with a first axis of steps."""
        step, count = self._step, context.num_samples
        samples = jnp.where(level.lengths > 0, jnp.arange(count), jnp.argmax(level.lengths))
        lengths = level.lengths[samples]

        def advance(memories: dict[str, Packed], now: Any) -> tuple[dict[str, Packed], Any]:
            time, linked = now
            known = as_values({**statics, **linked, **memories})
            values = run_vertices(self._inside, known, context.at_step(time)).values
            following = {}
            for memory in step.memories:
                old = memories[memory.agent]
                moves = time + 1 < lengths
                for each in old.levels:
                    moves = each.spread(moves)
                new = remembered(values[memory.layer], old).data
                data = jnp.where(along(moves, new), new, old.data)
                following[memory.agent] = replace(old, data=data)
            return following, {name: _arrays(values[name]) for name in self._kept}

        statics = {
            name: picked(Packed(inputs[at].data, inputs[at].levels), samples)
            for name, at in step.statics.items()
        }
        first = {
            name: picked(each, samples)
            for name, each in step.first_memories(inputs, context).items()
        }
        linked = {name: self._steps(inputs[at], level, samples) for name, at in step.links.items()}
        return dict(jax.lax.scan(advance, first, (jnp.arange(level.longest), linked))[1])

    def _steps(self, link: Value, level: Level, samples: jax.Array) -> Packed:
        """What one in-link gives at each step, along a new first axis."""
        own, *inner = link.levels
        data = link.data
        if own.lengths is not level.lengths:
            data = poisoned(data, (jnp.asarray(own.lengths) == level.lengths).all())
        last = level.lengths[samples][None] - 1
        times = jnp.minimum(jnp.arange(level.longest)[:, None], last)
        # As in Paddle, sub-sequences come front to back even in a reversed group.
        if self._step.reverse and not inner:
            times = last - times
        items = Packed(data, tuple(inner))
        return jax.vmap(lambda at: picked(items, at))(own.starts[samples][None] + times)

    def _rows(self, stacked: jax.Array, level: Level, *, turn: bool = True) -> jax.Array:
        """From [steps, samples, ...] to packed rows."""
        return level.from_padded(stacked.swapaxes(0, 1), reverse=turn and self._step.reverse)

    def _nested(
        self, name: str, arrays: Mapping[str, Any], inputs: Sequence[Value], level: Level
    ) -> Value:
        """The nested sequence of a layer that gave a sequence at each step."""
        step = self._step
        (each_step,) = arrays["levels"]
        steps, room = arrays["data"].shape[:2]
        capacity = jax.core.min_dim(steps * room, level.capacity * each_step.longest)
        outer = level
        for agent, at in step.links.items():
            if step.spec(agent).steps == step.spec(name).steps:
                outer, capacity = inputs[at].levels[0], inputs[at].levels[1].capacity
                break

        def by_sub_sequence(stacked: jax.Array) -> jax.Array:
            return self._rows(stacked, outer, turn=False)

        lengths = each_step.lengths
        starts = jnp.cumsum(lengths, axis=1) - lengths + room * jnp.arange(steps)[:, None]
        lengths = jnp.where(outer.valid, by_sub_sequence(lengths), 0)
        inner = Level(lengths, capacity, each_step.longest)
        places = inner.spread(by_sub_sequence(starts)) + inner.positions

        def rows(stacked: jax.Array) -> jax.Array:
            return jnp.take(stacked.reshape(-1, *stacked.shape[2:]), places, axis=0, mode="clip")

        value = _value(jax.tree.map(rows, {**arrays, "levels": (), "beams": None}))
        if arrays["beams"] is None:
            return replace(value, levels=(outer, inner))
        beams = replace(jax.tree.map(by_sub_sequence, arrays["beams"]), levels=(outer,))
        return Generated(value.data, levels=(outer, inner), beams=beams)


def _can_wait(vertex: Vertex) -> bool:
    # An agent is given its value, or takes it from an inner group. Both happen in the loop.
    kind = vertex.kind
    return kind.rowwise and not (isinstance(kind, Agent) or kind.output.steps)


def _arrays(value: Value) -> dict[str, Any]:
    """A value as a pytree."""
    return {
        "data": value.data,
        "extras": dict(value.extras),
        "logits": dict([value.logits] if value.logits else []),
        "levels": value.levels,
        "beams": value.beams if isinstance(value, Generated) else None,
    }


def _value(arrays: Mapping[str, Any]) -> Value:
    logits = next(iter(arrays["logits"].items()), None)
    return Value(arrays["data"], extras=arrays["extras"], logits=logits)
