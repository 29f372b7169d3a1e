"""A session as a checkpoint stores it, and whether a stored one is of the same run."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from oarlock.base.errors import CheckpointError
from oarlock.base.shards import LazyArray, is_spread
from oarlock.parameters.checkpoints import OF_STATE, OF_WEIGHTS, Base, Saved
from oarlock.parameters.files import on_host
from oarlock.proto import ModelConfig
from oarlock.proto.dtypes import as_declared
from oarlock.topology.migrations import migrated
from oarlock.trainer.checkpoints.codec import decode, encode
from oarlock.trainer.session import Session
from oarlock.trainer.step.state import TrainState

HostArrays = dict[str, NDArray[Any]]

_CLOCK = {
    "steps": "step",
    "pending": "window",
    **{name: name for name in ("updates", "passes", "skipped", "last_skipped")},
}
"""The stored name of each of the clock's fields."""

_USUAL_SETTINGS = {"accumulate": 1, "ema": None, "objectives": None, "gradient": None}
"""Those that a checkpoint need not name."""


def spread_arrays(session: Session) -> dict[str, Any]:
    """The weights that training changes and the state's arrays, where no process has them whole."""
    moving = session.store.get(
        [*session.trained, *session.buffers], session.options.placement.place
    )
    state = _named(session, session.get_state(), bool(session.clock.pending))
    arrays = {OF_WEIGHTS + name: each for name, each in moving.items()}
    arrays |= {OF_STATE + name: each for name, each in state.items()}
    return {name: each for name, each in arrays.items() if is_spread(each)}


def idle_prefixes(session: Session) -> tuple[str, ...]:
    """What the stored names start with of the states that rules do not use now."""
    return tuple(
        state_prefix(at) for at, it in enumerate(session.rules) if it.unwrapped.ignores_state
    )


def state_arrays(session: Session, sharded: Collection[str], *, keep: bool) -> HostArrays:
    """Copies of those that are not `sharded`. Every process must ask, but gets them only to `keep`.

    A state that its rule has never used is zeros, which take no memory here and no room on disk.
    """
    readable, arrays = session.options.placement.readable, {}
    unused = idle_prefixes(session)
    # One at a time, since the devices may not hold the whole state.
    for name, leaf in _named(session, session.get_state(), bool(session.clock.pending)).items():
        if OF_STATE + name in sharded:
            continue
        whole = readable(leaf)
        if keep:
            array = on_host(raw(whole))
            if name.startswith(unused) and _is_zeros(array):
                arrays[name] = np.broadcast_to(np.zeros((), array.dtype), array.shape)
            else:
                arrays[name] = np.array(array, order="C")
    return arrays


def weights_of(
    session: Session, bases: Mapping[str, Base], sharded: Collection[str]
) -> dict[str, Any]:
    """For each of the pool's weights its base, None if it is `sharded`, or else a copy."""
    store = session.store
    weights: dict[str, Any] = {
        name: None
        if OF_WEIGHTS + name in sharded
        else bases.get(name) or np.array(on_host(store.peek(name)), order="C")
        for name in store.names()
    }
    require_finite(session, not_finite(session, weights))
    return weights


def require_finite(session: Session, name: str | None) -> None:
    """Refuse to save, if there is the name of a weight that is not finite."""
    if name:
        raise CheckpointError(
            f"Parameter {name!r} was set to values that are not finite after step "
            f"{session.clock.steps}, so no checkpoint was written."
        )


def not_finite(session: Session, weights: Mapping[str, Any]) -> str | None:
    """The first of the weights that training changes which holds NaN or an infinity."""
    names = (name for name in (*session.trained, *session.buffers) if weights[name] is not None)
    return next((name for name in names if not np.isfinite(on_host(weights[name])).all()), None)


def session_fields(session: Session, arrays: HostArrays) -> dict[str, Any]:
    """The manifest's entries for the clock and the rules. Their arrays are added to `arrays`."""
    fields = {stored: getattr(session.clock, name) for name, stored in _CLOCK.items()}
    for at, rule in enumerate(session.rules):
        fields[_numbered("update", at)] = encode(rule.state_dict(), arrays, "the update equation")
    if len(session.rules) > 1:
        fields["trained_by"] = [list(rule.names) for rule in session.rules]
    return {**fields, "trained": list(session.trained)}


def restore_session(session: Session, saved: Saved) -> None:
    """Put back the weights, the state and the clock of a checkpoint that has no `difference`."""
    store, configs, placement = session.store, session.graph.parameters, session.options.placement
    run = {"updates": saved.run["step"], "window": 0, "skipped": 0, "last_skipped": 0} | saved.run
    with store.lock, session.options.placement.making_state():
        # As at the first step, the pool gets the types that are trained in, so nothing is rounded.
        session.check_out(store)
        for name in store.names():
            if (weights := saved.weights.get(name)) is not None:
                is_packed = name in configs and weights.size != configs[name].size
                if is_packed and store.shapes()[name] != weights.shape:
                    weights = as_declared(np.asarray(weights), configs[name])
                store.write(name, weights if name in configs else np.asarray(weights))
        # Weights that are still in the checkpoint's files must be read before it is pruned.
        store.get(list(configs), placement.place)
        placement.group.note_change()
        session.drop_window()
        state = session.get_state()
        # A checkpoint may have no average of a buffer, which then starts from the buffer itself.
        missing = [name for name in state.averages if f"average.{name}" not in saved.arrays]
        arrays = {f"average.{name}": store.read(name) for name in missing} | saved.arrays
        named = _named(session, state, bool(run["window"]))
        stored = {id(leaf): _like(leaf, arrays[name]) for name, leaf in named.items()}
        state = jax.tree.map(lambda leaf: stored.get(id(leaf), leaf), state)
        session.set_state(placement.loaded(state))
        placement.group.note_change()
        for name, key in _CLOCK.items():
            setattr(session.clock, name, run[key])
    for at, rule in enumerate(session.rules):
        rule.load_state_dict(decode(run[_numbered("update", at)], saved.arrays))
    session.single_samples.layers = ()


def difference(session: Session, settings: Mapping[str, Any], saved: Saved) -> str | None:
    """Why the session cannot go on from a checkpoint, if it cannot."""
    ours = session.graph.config
    if ours != (theirs := migrated(ModelConfig.FromString(saved.topology), ours)):
        return f"its topology differs from this one{_where(ours, theirs)}"
    stored = {**_USUAL_SETTINGS, **saved.run["settings"]}
    for name, value in settings.items():
        if (before := stored[name]) != value:
            return f"it was trained with {name}={before!r}, and this run has {value!r}"
    trained = saved.run.get("trained", session.model.graph.trainable)
    if others := set(trained) ^ set(session.trained):
        return f"parameter {min(others)!r} is frozen in only one of the two runs"
    for rule, names in zip(session.rules, saved.run.get("trained_by", ()), strict=False):
        if others := set(names) ^ set(rule.names):
            return f"parameter {min(others)!r} is trained by other objectives in the two runs"
    return None


def misfit(session: Session, saved: Saved) -> str | None:
    """Why the rules cannot use its state. A rule takes on the form that its state is stored in."""
    if not all(_fit_rule(session, at, saved) for at in range(len(session.rules))):
        return "its optimizer's state does not fit this update equation"
    return None


def _fit_rule(session: Session, at: int, saved: Saved) -> bool:
    rule, stem = session.rules[at], state_prefix(at)
    stored = {
        k.removeprefix(stem): it.shape for k, it in saved.arrays.items() if k.startswith(stem)
    }

    def fits(opt_state: Any) -> bool:
        shapes = {name: raw(it).shape for name, it in rule.named_state(opt_state).items()}
        return shapes.keys() == stored.keys() and all(
            _squeezed(shape) == _squeezed(stored[name]) for name, shape in shapes.items()
        )

    state = session.get_state()
    if fits(state.opt_states[at]):
        return True
    with session.store.lock, session.options.placement.making_state():
        params = session.first_params()
        other = rule.adapt({name: params[name] for name in rule.names}, fits)
    if other is not None:
        session.set_state(state.with_opt_state(at, other))
    return other is not None


def _named(session: Session, state: TrainState, with_window: bool) -> dict[str, Any]:
    """The state's arrays under their stored names."""
    named = {f"average.{name}": each for name, each in state.averages.items()}
    for at, (rule, opt_state) in enumerate(zip(session.rules, state.opt_states, strict=True)):
        named |= {state_prefix(at) + name: it for name, it in rule.named_state(opt_state).items()}
    if with_window and (window := state.window):
        gradients = [group[name] for group in window.gradients for name in session.trained]
        used = [window.used[name] for name in session.trained if name in window.used]
        sums = [*gradients, window.totals, window.normalisers, *used]
        named |= {f"window.{at}": each for at, each in enumerate(sums)}
    return named


def state_prefix(objective: int) -> str:
    """What the stored names of its rule's arrays start with."""
    return f"{_numbered('optimizer', objective)}."


def _numbered(stem: str, objective: int) -> str:
    return f"{stem}_{objective}" if objective else stem


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]


def _where(ours: ModelConfig, theirs: ModelConfig) -> str:
    for what, field in (("layer", "layers"), ("parameter", "parameters")):
        first, second = ({each.name: each for each in getattr(c, field)} for c in (ours, theirs))
        for name in {**first, **second}:
            if first.get(name) != second.get(name):
                return f", first in {what} {name!r}"
    return ""


def _is_key(leaf: Any) -> bool:
    return bool(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def raw(leaf: Any) -> Any:
    """An array as it is stored, which for a random key is its data."""
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def _is_zeros(array: NDArray[Any]) -> bool:
    """By its bits, so that -0.0 is kept."""
    return not np.count_nonzero(np.ascontiguousarray(array).reshape(-1).view(np.uint8))


def _like(leaf: Any, stored: Any) -> Any:
    if isinstance(stored, LazyArray) and (stored.shape, stored.dtype) == (leaf.shape, leaf.dtype):
        return stored
    stored = np.asarray(stored)
    if isinstance(leaf, np.ndarray) and _is_zeros(stored):
        # A state that is not in use stays off the device, where it takes no memory.
        return np.zeros(leaf.shape, leaf.dtype)
    like = raw(leaf)
    array = jax.device_put(stored.astype(like.dtype).reshape(like.shape))
    return (
        jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf)) if _is_key(leaf) else array
    )
