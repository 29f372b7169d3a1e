"""Update equations as users write them. Each factory makes a fresh one, with fresh side effects."""

import collections
import copy
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax

COMPILED, ON_HOST = {}, {}


def compiled(equation):
    COMPILED[equation.__name__] = lambda: equation


def compiled_factory(factory):
    COMPILED[factory.__name__] = factory


def on_host(reason):
    return lambda equation: ON_HOST.update({equation.__name__: (lambda: equation, reason)})


def on_host_factory(reason):
    return lambda factory: ON_HOST.update({factory.__name__: (factory, reason)})


@compiled
def momentum(value, gradient, velocity):
    velocity[:] = 0.9 * velocity - 0.05 * gradient
    value += velocity


@compiled
def adam(value, gradient, m, v, *, step):
    m *= 0.9
    m += 0.1 * gradient
    v[...] = 0.999 * v + 0.001 * gradient**2
    value -= 0.01 * np.sqrt(1 - 0.999**step) / (1 - 0.9**step) * m / (np.sqrt(v) + 1e-8)


@compiled
def returns_value(value, gradient):
    return value - 0.1 * gradient


@compiled
def returns_value_and_state(value, gradient, velocity):
    velocity = 0.5 * velocity + gradient
    return value - 0.05 * velocity, velocity


@compiled
def returns_value_and_edits_state(value, gradient, total):
    total += gradient * gradient
    return value - 0.1 * gradient / np.sqrt(total + 1e-6)


@compiled
def returns_the_old_value_as_state(value, gradient, previous):
    return value - 0.05 * gradient + 0.01 * (value - previous), value


@compiled
def writes_through_views(value, gradient):
    flat = value.reshape(-1)
    flat[::2] -= 0.1 * gradient.ravel()[::2]
    last = value.T[-1]
    last *= 0.9
    value[0, 1] = value[0, 0]
    np.flip(value, axis=1)[:, 0] += 0.01


@compiled
def view_sees_later_writes(value, gradient, state):
    row, before = value[0], value[0].copy()
    value -= 0.1 * gradient
    state[0] += row - before
    value += 0.1 * state


@compiled
def writes_to_copies_are_lost(value, gradient):
    value.flatten()[:] = 0
    scrambled = value.T.reshape(-1)
    scrambled *= 0.5
    copy.deepcopy(value).fill(7)
    value.astype(np.float32)[...] = 3
    value.astype(np.float32, copy=False)[...] -= 0.1 * gradient


@compiled
def overlapping_slices(value, gradient):
    value[:, 1:] -= 0.1 * value[:, :-1]
    value[:, ::-1] = value - 0.1 * gradient


@compiled
def rows_in_a_loop(value, gradient):
    for at, (row, slope) in enumerate(zip(value, gradient, strict=True)):
        row -= 0.1 / (at + 1) * slope


@compiled
def list_index(value, gradient):
    value[:, [0, 2]] -= 0.1 * gradient[:, [0, 2]]


@compiled
def masked_constant(value, gradient):
    value -= 0.1 * gradient
    value[np.abs(value) < 0.2] = 0


@compiled
def masked_update(value, gradient, speed):
    rising = gradient > 0
    value[rising] -= 0.1 * gradient[rising]
    speed[~rising] = 0.5 * speed[~rising] + np.abs(gradient[~rising])
    value[gradient < 0] += 0.05 * speed[gradient < 0]


@compiled
def masked_rows(value, gradient):
    value -= 0.1 * gradient
    value[np.linalg.norm(value, axis=1) > 0.8] *= 0.9


@compiled
def fixed_mask(value, gradient):
    chosen = np.arange(value.size).reshape(value.shape) % 2 == 0
    value[chosen] -= 0.1 * gradient[chosen]


@compiled
def out_and_where(value, gradient, scratch):
    np.multiply(gradient, 0.1, out=scratch)
    np.subtract(value, scratch, value)
    np.divide(value, 1.1, out=value, where=gradient > 0)
    np.clip(value, -0.9, 0.9, out=value)
    np.copyto(value, 0.25, where=(value > 0.2) & (value < 0.3))


@compiled
def edits_the_gradient(value, gradient):
    gradient *= np.minimum(1.0, 0.5 / np.linalg.norm(gradient))
    value -= gradient.clip(min=-0.2)


@compiled
def reductions(value, gradient):
    centred = gradient - gradient.mean(axis=0, keepdims=True) / 2
    value -= (
        0.1 * centred / (np.abs(gradient).max() + gradient.std() + np.sum(gradient**2) / value.size)
    )
    value -= 0.01 * np.median(gradient) + 0.001 * np.count_nonzero(gradient > 0)


@compiled
def numbers_are_not_edited_in_place(value, gradient):
    total = same = np.abs(gradient).sum()
    total += 5
    corner = value[0, 0]
    value -= 0.1 * gradient * same / total
    value[0, 1] = corner


@compiled
def signs_and_integers(value, gradient):
    value -= 0.02 * (2 * (gradient > 0) - 1) + 0.01 * np.sign(value)
    value -= 0.001 * (gradient * 3).astype(int) + 0.001 * (gradient > 0).astype(float)
    value += 0.01 * np.where(gradient > 0, -1, 0.5) + np.zeros_like(value)


@compiled
def matrix_products(value, gradient):
    value -= 0.05 * gradient + 0.001 * gradient @ gradient.T @ gradient


@compiled
def default_arguments(value, gradient, velocity, rate=0.05, *, keep=0.5):
    velocity[:] = keep * velocity + gradient
    value -= rate * velocity


@compiled
def by_name_and_step(value, gradient, gathered, *, name, step):
    gathered += gradient
    if step % 2 == 0:
        value -= (0.01 if name.endswith("wbias") else 0.05) / math.sqrt(step) * gathered
        gathered.fill(0)


@compiled
def looks_at_the_type(value, gradient):
    assert isinstance(value, np.ndarray)
    assert (value.dtype, value.ndim, np.shape(value)) == (np.float32, 2, gradient.shape)
    value -= np.float32(0.1) * gradient / len(value)


@compiled
def jax_numpy(value, gradient, square):
    square = 0.9 * square + 0.1 * jnp.square(gradient)
    change = same = jnp.clip(gradient * jax.lax.rsqrt(square + 1e-3), -2.0, 2.0) * 0.01
    change += 0.001
    return value - change - same / jnp.linalg.norm(gradient, axis=1, keepdims=True), square


def _direction(gradient):
    return jnp.tanh(gradient)


@compiled
def jax_numpy_in_a_helper(value, gradient):
    return value - 0.1 * _direction(gradient)


@compiled
def lamb(value, gradient, m, v):
    m += 0.1 * (gradient - m)
    v += 0.01 * (gradient**2 - v)
    change = m / (np.sqrt(v) + 1e-6) + 0.01 * value
    size, length = np.linalg.vector_norm(value), np.sqrt(np.einsum("ij,ij->", change, change))
    value -= 0.05 * np.where(np.isclose(length, 0, atol=1e-6), 1, size / length) * change


@compiled
def adafactor(value, gradient):
    square = gradient**2 + 1e-30
    rows, columns = square.mean(-1, keepdims=True), square.mT.mean(-1)
    change = gradient / np.sqrt(np.broadcast_to(rows, value.shape) * columns / rows.mean())
    value -= 0.05 * change / np.sqrt(np.mean(change**2)).clip(1)


@compiled
def pruning(value, gradient):
    scratch = np.empty_like(gradient)
    np.multiply(gradient, 0.1, out=scratch)
    value -= scratch
    np.putmask(value, np.abs(value) < np.quantile(np.abs(value), q=0.3), 0)
    np.putmask(value, value > 0.5, np.float32([0.4, 0.3]))


@compiled
def joins_arrays(value, gradient, previous):
    value -= 0.1 * np.stack([gradient, previous]).mean(axis=0)
    previous[:] = np.concatenate((gradient[:, 1:], np.zeros((len(value), 1))), 1)
    return value - 0.01 * jnp.stack([gradient, previous], axis=-1).max(axis=-1)


@compiled
def asks_for_sizes(value, gradient):
    assert np.result_type(value, 0.1) == jnp.result_type(value) == np.float32
    assert value.nbytes == value.itemsize * jnp.size(value) == 4 * math.prod(jnp.shape(value))
    value -= 0.1 * gradient / np.size(gradient, 1)


@compiled
def a_factor_decays_to_nothing(value, gradient, *, step):
    value -= 0.1 * gradient + 1e-8**step * value


@compiled
def jax_array_on_the_left(value, gradient, *, step):
    noise = jax.random.normal(jax.random.key(step), value.shape)
    rising = (noise < gradient).astype(jnp.float32)
    return 0.01 * noise + value - optax.cosine_decay_schedule(0.1, 9)(step) * gradient * rising


@compiled_factory
def decorator_that_reads_a_name():
    def rule(value, gradient):
        return value - 0.1 * jnp.tanh(gradient)

    @functools.wraps(rule)
    def logged(*args):
        assert rule.__name__ == "rule"
        return rule(*args)

    return logged


@compiled_factory
def partial_application():
    def rule(rate, value, gradient, velocity, keep):
        velocity[:] = keep * velocity - rate * gradient
        value += velocity

    return functools.partial(rule, 0.05, keep=0.8)


@compiled_factory
def callable_object_with_a_counter():
    class Decaying:
        calls = 0

        def __call__(self, value, gradient):
            self.calls += 1
            value -= 0.2 * gradient / self.calls

    return Decaying()


@compiled_factory
def counter_in_a_list():
    calls = []

    def rule(value, gradient):
        calls.append(None)
        value -= 0.2 / len(calls) * gradient

    return rule


@compiled_factory
def noise():
    random, buffer = np.random.default_rng(5), np.empty(12)

    def rule(value, gradient):
        random.standard_normal(out=buffer)
        value -= 0.1 * gradient + 0.01 * buffer[: value.size].reshape(value.shape)

    return rule


@compiled_factory
def decorated():
    def rule(value, gradient, velocity):
        velocity[:] = 0.5 * velocity + gradient
        value -= 0.05 * velocity

    return functools.wraps(rule)(lambda *args: rule(*args))


@on_host("branches on array values")
def branch(value, gradient, velocity):
    velocity *= 0.5
    row = velocity[0]
    if np.linalg.norm(gradient) > 3:
        gradient = gradient / 3
    row += 0.1
    velocity += gradient
    value -= 0.05 * velocity


@on_host("branches on array values")
def branch_from_a_later_step(value, gradient, velocity, *, step, name):
    velocity[:] = 0.5 * velocity + gradient
    scale = max(1.0, np.abs(gradient).max()) if step > 3 and "bias" in name else 1
    value -= 0.05 * velocity / scale


@on_host("branches on array values")
def zero_rate_at_first(value, gradient, *, step):
    if np.isfinite(gradient).all():
        value -= 0.02 * (step - 1) * gradient


@on_host("Python number")
def python_number(value, gradient):
    value -= 0.1 * gradient / math.sqrt(1 + float(np.sum(gradient**2)))


@on_host("np.svd")
def unknown_function(value, gradient):
    left, _, right = np.linalg.svd(gradient, full_matrices=False)
    value -= 0.05 * left @ right


@on_host("real array")
def through_asarray(value, gradient):
    np.asarray(value)[...] -= 0.1 * np.asarray(gradient)


@on_host("masked selection")
def mean_of_a_selection(value, gradient):
    value -= 0.1 * gradient + 0.01 * np.abs(gradient)[gradient**2 > 0].mean()


@on_host("masked selection")
def selections_under_different_masks(value, gradient):
    chosen = gradient == gradient.max()
    picked = gradient[chosen]
    chosen[:] = gradient == gradient.min()
    value[chosen] -= 0.1 * picked


@on_host("np.argsort")
def index_from_values(value, gradient):
    largest = np.argsort(-np.abs(gradient), axis=None)[:2]
    value.flat[largest] -= 0.1 * gradient.flat[largest]


@on_host("repeat a position")
def repeated_index(value, gradient):
    value[:, [0, 0, 1]] = value - 0.1 * gradient


@on_host("float64")
def double_precision(value, gradient):
    wide = gradient.astype(np.float64)
    value -= 0.1 * ((wide + 1e9) - 1e9)


@on_host("copy=False")
def option_that_writes(value, gradient):
    gradient[0, 0] = np.nan
    np.nan_to_num(gradient, copy=False)
    value -= 0.1 * gradient


@on_host("option dtype=")
def sum_in_double_precision(value, gradient):
    value -= 0.1 * gradient / (np.sum(1e25 * gradient**2, dtype=np.dtype("f8")) ** 2 / 1e50) ** 0.25


@on_host("option where=")
def sum_under_a_mask(value, gradient):
    value -= 0.1 * gradient + 0.01 * np.sum(gradient, where=gradient > 0)


@on_host("normal range")
def epsilon_below_float32(value, gradient):
    gradient[0, 0] = 0
    value -= 0.01 * gradient / (np.abs(gradient) + np.finfo(float).tiny)


@on_host("normal range")
def subnormal_epsilon(value, gradient):
    gradient[0, 0] = 0
    value -= 0.01 * gradient / np.maximum(np.abs(gradient), 1e-40)


@on_host("floating-point errors")
def catches_a_division_by_zero(value, gradient):
    gradient[0, 0] = 0
    try:
        with np.errstate(all="raise"):
            change = gradient / np.abs(gradient)
    except FloatingPointError:
        change = gradient
    value -= 0.1 * change


@on_host("branches on array values")
def silences_a_division_by_zero(value, gradient):
    gradient[0, 0] = 0
    with np.errstate(invalid="ignore"):
        change = gradient / np.abs(gradient)
    value -= 0.1 * (gradient if np.isnan(change).any() else change)


@on_host("divmod")
def reflected_operator(value, gradient):
    value -= 0.1 * gradient * divmod(1, 2 + np.abs(gradient))[1]


@on_host_factory("joins arrays")
def history_in_a_deque():
    history = collections.defaultdict(lambda: collections.deque(maxlen=2))

    def rule(value, gradient, *, name):
        history[name].append(gradient.copy())
        value -= 0.1 * np.stack(history[name]).mean(axis=0)

    return rule


@on_host("JAX code")
def jitted_helper(value, gradient):
    return value - _jitted(gradient)


_jitted = jax.jit(lambda gradient: 0.1 * gradient)


@on_host_factory("keeps an array")
def state_in_a_dict():
    velocities = {}

    def rule(value, gradient, *, name):
        velocities[name] = 0.5 * velocities.get(name, 0) + gradient
        value -= 0.05 * velocities[name]

    return rule


@on_host_factory("not given")
def state_in_its_own_arrays():
    totals = {}

    def rule(value, gradient, *, name):
        total = totals.setdefault(name, np.zeros(value.shape, np.float32))
        total += gradient**2
        value -= 0.1 * gradient / np.sqrt(total)

    return rule


@on_host_factory("branches on array values")
def side_effects_around_a_branch():
    random = np.random.default_rng(0)

    def rule(value, gradient):
        value -= random.uniform(0, 0.1) * gradient
        if gradient.sum() > 0:
            value += random.normal(0, 0.01, value.shape)

    return rule


@compiled
def the_copy_module_keeps_memory_order(value, gradient):
    for duplicate in (copy.copy, copy.deepcopy):
        turned = duplicate(gradient.T)
        turned.reshape(-1)[:] = 0  # of a copy, unless `turned` is in C order
        value -= 0.05 * turned.T


@compiled
def an_outside_array_changes_its_memory_order(value, gradient, *, step):
    ones = np.ones(value.shape[::-1], np.float32, order="CF"[step % 2])
    turned = gradient.T * ones
    turned.reshape(-1)[:] *= 0.5
    value -= 0.1 * turned.T


@compiled
def written_for_complex_parameters_too(value, gradient, square):
    square += (gradient * gradient.conj()).real + np.real(np.conj(value)) ** 2
    value -= 0.1 * gradient / np.sqrt(square + 1)


@on_host_factory("object's id")
def state_by_id():
    velocities = {}

    def rule(value, gradient):
        velocities[id(value)] = 0.5 * velocities.get(id(value), 0) + gradient
        value -= 0.05 * velocities[id(value)]

    return rule


class _Counter:
    def __init__(self):
        self.counts = collections.Counter()

    def add(self, array):
        self.counts[id(array)] += 1
        return self.counts[id(array)]


@on_host_factory("object's id")
def count_by_id_in_a_helper_object():
    helpers = {"counter": _Counter()}

    def rule(value, gradient, state):
        value -= 0.1 * gradient / helpers["counter"].add(state)

    return rule


@on_host_factory("keeps an array")
def keeps_the_old_value_and_returns_a_new_one():
    previous = {}

    def rule(value, gradient, *, name):
        moved = value - previous.get(name, value)
        previous[name] = value
        return value - 0.05 * gradient + 0.5 * moved

    return rule


@on_host_factory("keeps an array")
def kept_values_stay_live_and_kept_gradients_do_not():
    values, gradients = {}, {}

    def rule(value, gradient, *, name):
        first = gradients.setdefault(name, gradient)
        total = sum(np.abs(each).sum() for key, each in values.items() if key != name)
        values.setdefault(name, value)
        value -= 0.2 * (gradient + 0.1 * first) / (1 + total)

    return rule


@on_host_factory("shuffles")
def shuffles_the_gradient():
    random, legacy = np.random.default_rng(0), np.random.RandomState(0)

    def rule(value, gradient):
        random.shuffle(gradient, axis=1)
        legacy.shuffle(gradient)
        value -= 0.05 * gradient

    return rule


@on_host_factory("shuffles")
def shuffles_under_another_name():
    mix = np.random.default_rng(0).shuffle
    return lambda value, gradient: mix(gradient) or value - 0.05 * gradient


@on_host_factory("fill an array")
def noise_into_its_state():
    random = np.random.default_rng(0)

    def rule(value, gradient, noise):
        random.standard_normal(dtype=np.float32, out=noise)
        value -= 0.1 * gradient + 0.01 * noise

    return rule


@on_host("exact type")
def looks_at_the_exact_type(value, gradient):
    value -= (0.1 if type(gradient) is np.ndarray else 0) * gradient


@on_host("on integers")
def last_digit_of_a_large_integer(value, gradient):
    large = (np.sign(gradient) * 2.0**30).astype(np.int64)
    value -= 0.05 * gradient * ((large + 1) - large)


@on_host("on integers")
def integer_division_by_zero(value, gradient):
    with np.errstate(divide="ignore"):
        value -= 0.05 * gradient * (2 // np.sum(gradient > 1e9) + 1)


@on_host("cannot hold")
def large_integer_from_outside(value, gradient):
    value -= 0.05 * gradient * ((gradient > 0) + 2**30 - 2**30)


@on_host("normal range")
def array_of_epsilons_below_float32(value, gradient):
    gradient[0, 0] = 0
    value -= 0.01 * gradient / (np.abs(gradient) + np.full(value.shape, 1e-60))
