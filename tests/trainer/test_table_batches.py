import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from PIL import Image

from oarlock import CheckpointError, DataError, auto, infer, parameters, readers, topology
from oarlock.readers import blocks
from oarlock.readers.sources.tabular import arrow_tables
from oarlock.topology import attr, data_type, layer, parse_network
from oarlock.trainer import EndIteration, SGDTrainer, optimizer
from oarlock.trainer.checkpoints import Checkpoints
from oarlock.trainer.data import by_block
from oarlock.trainer.data.feeder import Feeder
from oarlock.trainer.runtime.model import model_for


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(arrow_tables, "_MOST_ROWS", 37)
    monkeypatch.setattr(by_block, "_NUMBERS_AT_ONCE", 2000)


def frame_of(count, seed=0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.normal(size=(count, 3)), columns=["a", "b", "c"])
    return frame.assign(Label=frame["a"] > frame["b"])


def classifier():
    x = layer.data("x", data_type.dense_vector(3))
    label = layer.data("label", data_type.integer_value(2))
    return parse_network(layer.classification_cost(layer.fc(x, 2, name="out"), label))


def identity(size, **shape):
    x = layer.data("x", data_type.dense_vector(size), **shape)
    net = parse_network(layer.fc(x, size, param_attr=attr.Param(initializer=np.eye(size))))
    return net, parameters.create(net)


def batches(net, reader, size):
    graph = model_for(net, None).graph
    found = Feeder(graph, graph.vertices, size, None).batches(reader(), "the data")
    return [(jax.tree.leaves(each.arrays), each.size, each.end) for each in found]


def mixed_model():
    inputs = [
        layer.data("x", data_type.dense_vector(3)),
        layer.data("v", data_type.dense_vector(2)),
        layer.embedding(layer.data("id", data_type.integer_value(9)), 2),
        layer.pooling(layer.embedding(layer.data("words", data_type.integer_value_sequence(9)), 2)),
    ]
    label = layer.data("label", data_type.integer_value(2))
    return parse_network(layer.classification_cost(layer.fc(inputs, 2), label))


@pytest.mark.parametrize("seed", range(24))
def test_blocks_give_the_samples_and_batches_that_rows_give(monkeypatch, seed):
    random = np.random.default_rng(seed)
    count = int(random.choice([1, 36, 37, 200, 2200]))
    frame = frame_of(count, seed).assign(
        v=list(random.normal(size=(count, 2))),
        id=random.integers(9, size=count),
        words=[random.integers(9, size=n).tolist() for n in random.integers(1, 6, size=count)],
        note=[f"row {n}" for n in range(count)],
    )
    table = readers.table(frame, gather={"x": ["a", "b", "c"]})
    buffer, size, first = (
        int(random.choice(each)) for each in ([1, 5, 37, 90, 10**9], [1, 16, 50], [40, 10**9])
    )

    def decorated(reader):
        reader = readers.firstn(readers.shuffle(reader, buffer, seed=seed), first)
        return readers.batch(reader, 7, drop_last=count > 7 and seed % 2) if seed % 3 else reader

    rows = list(table())
    np.testing.assert_equal(list(decorated(table)()), list(decorated(rows)()))
    expected = batches(mixed_model(), decorated(rows), size)
    monkeypatch.setattr(blocks, "values_of", None)  # which would make the rows' objects
    found = batches(mixed_model(), decorated(table), size)
    np.testing.assert_equal(found, expected)
    assert [each.dtype for each in found[0][0]] == [each.dtype for each in expected[0][0]]


def test_every_source_trains_as_the_arrays_do(tmp_path):
    frame, net = frame_of(100), classifier()
    frame.to_parquet(tmp_path / "t.parquet")
    frame.to_csv(tmp_path / "t.csv")
    arrays = readers.np_array(x=frame[["a", "b", "c"]].to_numpy(), label=frame["Label"].to_numpy())
    others = [
        pl.from_pandas(frame),
        pa.table(frame),
        tmp_path / "t.parquet",
        str(tmp_path / "t.csv"),
    ]
    weights = []
    for source in arrays, frame, *others, readers.shard(readers.filter(None, frame)):
        pool = parameters.create(net, seed=0)
        SGDTrainer(optimizer.Momentum(0.1)).train(
            readers.shuffle(source, 30), net, pool, 2, batch_size=16
        )
        weights.append(np.array(pool["_out.w0"]))
        np.testing.assert_array_equal(weights[-1], weights[0])


@pytest.mark.parametrize(
    "decorate", [lambda it: it, lambda it: readers.shuffle(it, 50), lambda it: readers.batch(it, 9)]
)
def test_a_run_on_a_table_resumes_exactly(tmp_path, decorate):
    frame, net, path = frame_of(150), classifier(), tmp_path / "t.csv"
    frame.to_csv(path, index=False)

    def run(folder, stop=None):
        def handler(event):
            if isinstance(event, EndIteration) and (event.pass_id, event.batch_id) == stop:
                raise KeyError("stopped")

        pool, saves = parameters.create(net, seed=0), Checkpoints(tmp_path / folder, every=3)
        SGDTrainer(optimizer.Adam(0.1)).train(
            decorate(path), net, pool, 2, event_handler=handler, batch_size=8, checkpoint=saves
        )
        return np.array(pool["_out.w0"])

    for folder in "cut", "edited":
        with pytest.raises(KeyError, match="stopped"):
            run(folder, stop=(1, 11))
    np.testing.assert_array_equal(run("cut"), run("whole"))
    frame.assign(c=frame["c"] + 1).to_csv(path, index=False)
    with pytest.raises(CheckpointError, match="differs"):
        run("edited")


def test_infer_reads_a_frames_rows():
    frame = pd.DataFrame(np.array([[5.0], [6.0], [7.0]]))
    assert infer(*identity(1), frame).tolist() == [[5], [6], [7]]
    wide = pl.DataFrame({"p1": [1, 2], "p2": [0.5, None]})
    np.testing.assert_equal(infer(*identity(2), readers.table(wide, missing=9)), [[1, 0.5], [2, 9]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda it: it.assign(d=0),
            r"no column 'x', which takes 3 .*\['a', 'b', 'c', 'd'\].*gather=",
        ),
        (lambda it: it.rename(columns={"Label": "y"}), "has no column 'label'"),
        (
            lambda it: it.assign(Label=[0] * 70 + [2] * 30),
            "'label' of sample 70 is 2, which is out",
        ),
        (
            lambda it: it.assign(b=[1] * 80 + ["1o"] + [2] * 19),
            "Column 'b' is text because of '1o' in the DataFrame, row 80",
        ),
    ],
)
def test_a_frame_that_does_not_fit_is_refused(change, message):
    with pytest.raises(DataError, match=message):
        batches(classifier(), readers.table(change(frame_of(100))), 16)


def test_spare_columns_keep_the_order_of_training(tmp_path):
    net, frame = classifier(), frame_of(64)
    pool, trainer = parameters.create(net, seed=0), SGDTrainer(optimizer.Adam(0.1), ema=0.5)
    other = frame[["c", "Label", "a", "b"]].rename(columns={"a": "A"}).assign(id=7)
    trainer.train(frame, net, pool, test_data_reader=other)
    values = frame[["a", "b", "c"]].to_numpy()
    for weights in pool, trainer.averaged(net, pool):
        expected = infer(net, weights, values)
        for source in other, readers.filter(bool, other):
            np.testing.assert_allclose(infer(net, weights, source), expected, atol=1e-6)
    assert trainer.test(other, net, pool).cost == trainer.test(frame, net, pool).cost
    with pytest.raises(DataError, match="no column 'b', which 'x' was trained on"):
        infer(net, pool, frame.rename(columns={"b": "d"}))
    pool.save(tmp_path / "w.safetensors")
    with pytest.raises(DataError, match=r"in which order .* gather="):
        infer(net, parameters.load(tmp_path / "w.safetensors"), frame)


def test_a_target_is_never_taken_from_a_spare_column():
    x, y = (layer.data(name, data_type.dense_vector(1)) for name in "xy")
    net = parse_network(layer.square_error_cost(layer.fc(x, 1), y))
    with pytest.raises(DataError, match="has no column 'y'"):
        batches(net, readers.table(pa.table({"x": [1.0], "id": [7]})), 16)


def test_infer_fits_an_image_to_the_model(tmp_path):
    (image := Image.new("RGB", (8, 6), (255, 0, 51))).save(path := tmp_path / "1.png")
    for given in image, path, str(path), [path], tmp_path:
        found = infer(*identity(6, height=1, width=2), given)
        np.testing.assert_allclose(found, [[1, 1, 0, 0, 0.2, 0.2]], atol=1e-6)
    np.testing.assert_allclose(infer(*identity(48), path), [[0.299 + 0.114 * 0.2] * 48], atol=1e-6)


def test_layers_that_name_their_columns_get_the_same_from_blocks_and_rows(tmp_path):
    frame = frame_of(120).assign(
        version=["1.10", "1.1", "2.0", "beta"] * 30,
        day=pd.date_range("2024-01-01", periods=120),
        c=lambda it: it["c"].mask(it["c"] > 1),
    )
    model = auto.train(frame, "a", out=tmp_path / "run", passes=1)
    net, pool = topology.load(tmp_path / "run"), parameters.load(tmp_path / "run")
    # On its own, this file would show a column of numbers, in which 1.10 is 1.1.
    (few := frame[frame["version"] != "beta"]).to_csv(tmp_path / "few.csv")
    expected = infer(net, pool, few.to_dict("records"))
    for source in few, few[few.columns[::-1]], tmp_path / "few.csv":
        np.testing.assert_allclose(infer(net, pool, source), expected, atol=1e-6)
    np.testing.assert_allclose(model.predict(few), expected[:, 0], atol=1e-6)
