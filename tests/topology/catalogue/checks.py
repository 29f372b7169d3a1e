"""Running a case under jit, and holding it to its reference."""

from dataclasses import replace

import jax
import numpy as np
from jax import tree

from oarlock import topology
from oarlock.topology.inputs.ragged import Packed, SparseRows
from tests.topology.catalogue.case import SAMPLES, by_key, packed

RELATIVE = 2e-5
STEP = 1e-6


def widened(values):
    """`values` with float64 copies of the real arrays."""
    return tree.map(lambda a: a.astype(np.float64) if _is_real(a) else a, values)


def check_case(case):
    """Compare the output and all gradients, in test mode and in training."""
    config = case.config()
    params, fields = case.draw(config)
    results = _run(topology.compile(config), params, packed(config, fields))
    v = widened(by_key(params, fields))
    seen = case.observe(_unpacked(results[True][0])) if case.observe else {}
    differences = {}
    for training, (output, cotangent, found) in results.items():
        mode = "training" if training else "test mode"
        reference = (training and case.in_training) or case.reference
        _assert_matches(case, _unpacked(output), reference({**v, **seen}), f"output in {mode}")
        if cotangent is None:
            continue

        cotangent, found = widened(_unpacked(cotangent)), by_key(*found)
        if case.gradients:
            wanted = case.gradients({**v, **seen}, cotangent, training)
        else:
            if reference not in differences:
                differences[reference] = _differences(reference, {**v, **seen}, found, cotangent)
            wanted = differences[reference]
        assert found.keys() == wanted.keys()
        assert any(gradient.any() for gradient in tree.leaves(wanted)) != case.constant
        for key, gradient in wanted.items():
            if isinstance(found[key], Packed):
                padding = found[key].data[found[key].levels[-1].lengths.sum() :]
                assert not padding.any(), f"{case.name}: the padding of {key} has a gradient"
            _assert_matches(case, _unpacked(found[key]), gradient, f"gradient of {key} in {mode}")


def check_neighbours(case):
    """Among other samples, in another order and with other padding, each output stays the same."""
    config = case.config()
    params, fields = case.draw(config)
    others = [case.draw(config, seed)[1] for seed in (1, 2)]
    order = np.random.default_rng(len(case.name)).permutation(3 * SAMPLES).tolist()
    crowd = {
        name: [[*own, *others[0][name], *others[1][name]][at] for at in order]
        for name, own in fields.items()
    }
    for name, own in fields.items():
        if isinstance(own, np.ndarray):
            crowd[name] = np.stack(crowd[name])
    batch = {name: _with_other_padding(each) for name, each in packed(config, crowd).items()}
    model = topology.compile(config)
    output = _unpacked(jax.jit(lambda: model.forward(params, batch, outputs="out")["out"])())
    expected = case.reference(widened(by_key(params, fields)))
    for sample in range(SAMPLES):
        _assert_matches(case, output[order.index(sample)], expected[sample], f"sample {sample}")


def _with_other_padding(field):
    if not isinstance(field, Packed) or isinstance(field.data, SparseRows):
        return field
    data, used = field.data.copy(), field.levels[-1].lengths.sum()
    data[used:] = data[used - 1]
    return replace(field, data=data)


def _run(model, params, batch):
    """For each mode: the output, a cotangent, and the gradients of parameters and dense fields."""

    def in_mode(training, params, batch, key):
        def output(params, reals):
            fed = {**batch, **{name: _holding(batch[name], data) for name, data in reals.items()}}
            y = model.forward(params, fed, outputs="out", training=training, key=key)["out"]
            return _data(y), y

        reals = {name: _data(field) for name, field in batch.items() if _is_real(_data(field))}
        data, pull_back, y = jax.vjp(output, params, reals, has_aux=True)
        if not _is_real(data):
            return y, None, None
        cotangent = np.random.default_rng(0).standard_normal(data.shape, np.float32)
        if isinstance(y, Packed):
            cotangent = (cotangent.T * y.levels[-1].valid.reshape(*[1] * (data.ndim - 1), -1)).T
        of_params, of_reals = pull_back(cotangent)
        of_fields = {name: _holding(batch[name], each) for name, each in of_reals.items()}
        return y, _holding(y, cotangent), (of_params, of_fields)

    # One program for both modes halves the time spent compiling.
    both = jax.jit(lambda *given: {mode: in_mode(mode, *given) for mode in (False, True)})
    with jax.numpy_rank_promotion("raise"):
        return jax.device_get(both(params, batch, jax.random.key(0)))


def _differences(reference, v, keys, cotangent):
    """Central differences of the reference, weighted by the cotangent."""

    def weighted():
        pairs = zip(tree.leaves(reference(v)), tree.leaves(cotangent), strict=True)
        return np.concatenate([np.zeros(0), *((y * c).ravel() for y, c in pairs)])

    def gradient_of(array):
        gradient = np.zeros(array.shape)
        for at in np.ndindex(array.shape):
            middle = array[at]
            array[at] = middle + STEP
            up = weighted()
            array[at] = middle - STEP
            gradient[at] = (up - weighted()).sum() / (2 * STEP)
            array[at] = middle
        return gradient

    return {key: tree.map(gradient_of, v[key]) for key in keys}


def _assert_matches(case, found, wanted, what):
    what = f"{case.name}: {what}"
    assert tree.structure(found) == tree.structure(wanted), what
    for ours, theirs in zip(tree.leaves(found), map(np.asarray, tree.leaves(wanted)), strict=True):
        assert ours.shape == theirs.shape, what
        if _is_real(theirs):
            assert ours.dtype == np.float32, what
            np.testing.assert_allclose(ours, theirs, RELATIVE, case.absolute, False, what)
        else:
            np.testing.assert_array_equal(ours, theirs.astype(np.int32), what, strict=True)


def _data(value):
    return value.data if isinstance(value, Packed) else value


def _holding(value, data):
    return replace(value, data=data) if isinstance(value, Packed) else data


def _unpacked(value):
    return value.unpack() if isinstance(value, Packed) else np.asarray(value)


def _is_real(array):
    return not isinstance(array, SparseRows) and array.dtype.kind == "f"
