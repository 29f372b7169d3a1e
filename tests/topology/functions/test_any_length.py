"""Array fields whose first axis has any length."""

import jax.numpy as jnp
import numpy as np
import pytest

from oarlock import OarlockError, infer, parameters, topology
from oarlock.topology import data_type, from_function, layer, parse_network, weighted
from oarlock.trainer import SGDTrainer, optimizer

RANDOM = np.random.default_rng(0)


def predicted(predict, inputs, samples, **options):
    def loss(w, batch):
        return jnp.zeros(len(next(iter(batch.values())).mask))

    model = from_function(loss, 1.0, inputs, predict=lambda w, batch: predict(batch))
    return infer(model, parameters.create(model), samples, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "dtype"), [((), "int32"), ((2, 3), "uint8"), ((2,), "complex64"), ((), "bool")]
)
def test_values_arrive_exactly_with_a_mask(shape, dtype):
    def echo(batch):
        values, mask = batch["x"]
        assert values.dtype == dtype and values.shape == (*mask.shape, *shape)
        return values

    given = [RANDOM.integers(0, 2**31, (n, *shape)).astype(dtype) for n in (3, 0, 17, 0, 0, 0)]
    samples = [{"x": each if at % 2 == 0 else each.tolist()} for at, each in enumerate(given)]
    found = predicted(echo, {"x": data_type.array((None, *shape), dtype)}, samples, batch_size=3)
    for ours, theirs in zip(found, given, strict=True):
        assert ours.dtype == dtype and np.array_equal(ours, theirs)


def test_samples_and_ready_batches_give_the_mean_over_all_steps():
    def loss(w, batch):
        values, mask = batch["x"]
        return weighted(w * values, mask[..., None]), {"sum": values.sum(axis=(1, 2))}

    model = from_function(loss, 2.0, {"x": data_type.array((None, 2))})
    given = [RANDOM.random((n, 2)) for n in (5, 5, 1, 9)]
    trainer, pool = SGDTrainer(optimizer.Adam()), parameters.create(model)
    ready = [{"x": np.stack(given[:2])}, {"x": given[2:]}]
    for result in (
        trainer.test(given, model, pool, batch_size=2),
        trainer.test(ready, model, pool, batch_size=None),
    ):
        assert result.cost == pytest.approx(2 * np.concatenate(given).mean(), rel=1e-6)
        assert result.metrics["sum"] == pytest.approx(np.concatenate(given).sum() / 4, rel=1e-6)


def test_shapes_are_few_and_a_long_field_does_not_pad_a_short_one():
    inputs = {"audio": data_type.array((None,)), "text": data_type.integer_value_sequence(3)}
    layers = [layer.data(name, kind) for name, kind in inputs.items()]
    compiled, shapes = topology.compile(parse_network(layers)), set()
    for lengths in RANDOM.integers(1, 4000, (60, 8)):
        batch = compiled.pack({"audio": [np.ones(n) for n in lengths], "text": [[1, 2]] * 8})
        shapes.add((len(batch["audio"].data), batch["text"].levels[0].longest))
    assert len(shapes) <= 6 and {text for _, text in shapes} == {16}


def test_built_layers_take_it_as_a_sequence():
    x = layer.data("x", data_type.array((None, 2), "uint8"))
    model = parse_network(layer.last_seq(x))
    found = infer(model, parameters.create(model), [{"x": [[1, 2], [3, 4]]}, {"x": [[5, 6]]}])
    assert found.dtype == np.float32 and found.tolist() == [[3, 4], [5, 6]]


@pytest.mark.slow
def test_a_prediction_has_the_lengths_of_the_fields_that_it_follows():
    inputs = {name: data_type.array((None,)) for name in "ab"}
    uneven = [{"a": [1, 2, 3], "b": [10]}]
    found = predicted(lambda x: x["b"].values + x["a"].values.sum(1)[:, None], inputs, uneven)
    assert found[0].tolist() == [16]

    def paired(batch):
        return batch["a"].values + batch["b"].values

    assert predicted(paired, inputs, [{"a": [1, 2], "b": [3, 4]}])[0].tolist() == [4, 6]
    with pytest.raises(OarlockError, match="pairs them step by step"):
        predicted(paired, inputs, uneven)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.ones((4, 3)), r"has shape \(4, 3\), but its data layer needs \(None, 2\)"),
        (np.ones(2), r"has shape \(2,\), but"),
        ([[1, 2], [3, 300]], "at step 1 has the value 300, which uint8 cannot hold"),
        (7, r"needs an array of shape \(None, 2\)"),
    ],
)
def test_a_value_that_does_not_fit_is_refused(value, message):
    config = parse_network(layer.data("x", data_type.array((None, 2), "uint8")))
    with pytest.raises(OarlockError, match=message):
        topology.compile(config).pack({"x": [value]})


def test_only_the_first_length_is_free():
    assert repr(data_type.array((None, 2))) == "array((None, 2), 'float32')"
    with pytest.raises(OarlockError, match="Only the first length"):
        data_type.array((2, None))
