import jax
import numpy as np
import pytest

from oarlock import ArgumentError, ConfigError, DataError, infer, parameters
from oarlock.topology import data_type, from_function, layer, parse_network
from oarlock.trainer import SGDTrainer, optimizer
from tests.trainer.models import classifier, classifier_samples, counting_compiles, probabilities

SAMPLES = classifier_samples(10)
XS = np.stack([sample["x"] for sample in SAMPLES])


@pytest.mark.parametrize(
    "make",
    [
        lambda: SAMPLES,
        lambda: [{"x": x} for x in XS],
        lambda: [(x,) for x in XS],
        lambda: [(x, None) for x in XS],
        lambda: XS,
        lambda: XS.tolist(),
        lambda: iter(SAMPLES),
        lambda: lambda: iter(SAMPLES),
    ],
)
def test_the_prediction_in_test_mode_needs_no_label(make):
    topology, pool = classifier(dropout=0.5)
    result = infer(topology, pool, make(), batch_size=4)
    assert type(result) is np.ndarray
    np.testing.assert_allclose(result, probabilities(pool, SAMPLES), rtol=1e-5)


def test_any_layers_can_be_asked_for():
    topology, pool = classifier()
    result = infer(topology, pool, SAMPLES, ["hidden", "cost"])
    picked = probabilities(pool, SAMPLES)[range(10), [sample["label"] for sample in SAMPLES]]
    np.testing.assert_allclose(result["hidden"], np.tanh(XS @ pool["_hidden.w0"]), atol=1e-6)
    np.testing.assert_allclose(result["cost"][:, 0], -np.log(picked), rtol=1e-5)


def test_a_second_call_compiles_nothing_and_sees_edits_which_stay_open():
    topology, pool = classifier()
    infer(topology, pool, SAMPLES)
    lent = pool.get_parameter("_out.wbias")
    with counting_compiles() as compiles:
        for winner in (2, 0):
            lent[:] = 100 * np.eye(3)[winner]
            assert (infer(topology, pool, SAMPLES).argmax(axis=1) == winner).all()
        assert compiles() == 0


def test_outputs_go_by_layer_or_name_and_mistakes_are_named():
    x = layer.data("x", data_type.dense_vector(5))
    first, second = layer.fc(x, 2), layer.fc(x, 2)
    topology = parse_network(first, second)
    pool = parameters.create(topology)
    expected = XS @ pool["___fc_layer_1__.w0"]
    np.testing.assert_allclose(infer(topology, pool, XS, second), expected, atol=1e-6)
    with pytest.raises(ArgumentError, match="Choose with output="):
        infer(topology, pool, XS)
    with pytest.raises(ArgumentError, match="no layer 'third'"):
        infer(topology, pool, XS, "third")
    with pytest.raises(ArgumentError, match="list of samples"):
        infer(topology, pool, SAMPLES[0], first)
    with pytest.raises(DataError, match="no samples"):
        infer(topology, pool, [], first)
    with pytest.raises(ConfigError, match="is missing"):
        infer(topology, classifier()[1], XS, first)


def test_random_numbers_depend_on_the_seed_and_the_batchs_position_alone():
    def noise(w, batch, key):
        return w * jax.random.uniform(key, batch["x"].shape)

    model = from_function(noise, 1.0, {"x": data_type.array(())}, predict=noise)
    pool = parameters.create(model)
    drawn = infer(model, pool, [0.0] * 12, batch_size=4)
    assert len(set(drawn)) == 12
    np.testing.assert_array_equal(infer(model, pool, [5.0] * 8, batch_size=4, seed=0), drawn[:8])
    assert not set(drawn) & set(infer(model, pool, [0.0] * 12, batch_size=4, seed=1))

    costs = infer(model, pool, [0.0] * 12, "cost", batch_size=4, seed=7)
    trainer = SGDTrainer(optimizer.Momentum(0), seed=7)
    for _ in range(2):
        assert trainer.test([0.0] * 12, model, pool, 4).cost == pytest.approx(costs.mean())
        trainer.train([0.0] * 4, model, pool)
