"""The loaders of torch, Grain and Hugging Face, against loops that read them by hand."""

import numpy as np
import pytest

from oarlock import OarlockError, infer, parameters, readers
from oarlock.topology import data_type, from_function
from oarlock.trainer import EndIteration, handlers
from tests.trainer.checkpoints.resuming import ROWS, STOPS, TOPOLOGY, TRAINER, check_resumes, train
from tests.trainer.checkpoints.runs import stop_at
from tests.trainer.checkpoints.test_loader_state import Shuffler
from tests.trainer.models import B, W, assert_close, assert_identical, numpy_training

pytestmark = pytest.mark.slow

COLUMNS = {name: np.stack([row[name] for row in ROWS]) for name in "xy"}


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def grain():
    return pytest.importorskip("grain")


@pytest.fixture
def datasets(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    return pytest.importorskip("datasets")


def by_hand(samples):
    def momentum(value, gradient, velocity):
        velocity[:] = 0.9 * velocity - 0.01 * gradient
        value += velocity

    rows = [{name: np.asarray(sample[name], "f") for name in "xy"} for sample in samples]
    return numpy_training(momentum, parameters.create(TOPOLOGY), rows)[0]


def rows_of(batches):
    return [{"x": x, "y": y} for xs, ys in batches for x, y in zip(xs, ys, strict=True)]


def pairs(torch):
    return torch.utils.data.TensorDataset(*map(torch.tensor, COLUMNS.values()))


@pytest.mark.parametrize("order", ["global", "own", "by epoch"])
def test_a_shuffling_torch_loader(torch, order, tmp_path):
    data = torch.utils.data

    def start():
        torch.manual_seed(0)
        own = torch.Generator().manual_seed(1) if order == "own" else None
        sampler = data.DistributedSampler(ROWS, 1, 0) if order == "by epoch" else None
        loader = data.DataLoader(pairs(torch), 4, sampler is None, sampler, generator=own)
        return {"reader": loader, "batch_size": 32}

    loader, batches = start()["reader"], []
    for epoch in range(3):
        if order == "by epoch":
            loader.sampler.set_epoch(epoch)
        batches += loader
    assert not torch.equal(batches[0][0], batches[10][0])
    assert_close(check_resumes(start, tmp_path), by_hand(rows_of(batches)))


@pytest.mark.parametrize("own", [False, True])
def test_a_torch_test_loader_may_draw_from_the_same_generator(torch, own, tmp_path):
    def start():
        torch.manual_seed(0)
        generator = torch.Generator().manual_seed(1) if own else None
        first, second = (
            torch.utils.data.DataLoader(ROWS, 4, shuffle, generator=generator)
            for shuffle in (True, False)
        )
        return {
            "reader": first,
            "test_data_reader": second,
            "handlers": [handlers.EvaluateEvery(4)],
        }

    check_resumes(start, tmp_path)


def test_torch_transforms_and_a_hidden_generator(torch, tmp_path):
    def jitter(rows):
        return {k: torch.tensor(np.stack([row[k] for row in rows])) + torch.rand(()) for k in "xy"}

    def start(generator=None):
        torch.manual_seed(0)
        loader = torch.utils.data.DataLoader(ROWS, 4, True, collate_fn=jitter, generator=generator)
        return {"reader": readers.map_readers(dict, loader), "batch_size": None}

    def hidden():
        return start(torch.Generator().manual_seed(1))

    check_resumes(start, tmp_path / "global")
    with pytest.raises(OarlockError, match="replay_all=True"):
        check_resumes(hidden, tmp_path / "refused")
    check_resumes(hidden, tmp_path / "replayed", replay_all=True)


@pytest.mark.filterwarnings("ignore:.*fork.*", "ignore:This DataLoader will create")
@pytest.mark.parametrize("persistent", [False, True])
def test_torch_workers(torch, persistent, tmp_path):
    def start():
        torch.manual_seed(0)
        options = {"num_workers": 1, "persistent_workers": persistent, "timeout": 120}
        return {"reader": torch.utils.data.DataLoader(ROWS, 4, True, **options)}

    check_resumes(start, tmp_path, [(EndIteration, 15)])


def test_a_state_may_hold_tensors(torch, tmp_path):
    class WithTensors(Shuffler):
        def state_dict(self):
            return [torch.tensor(self.state["order"]), self.state["at"]]

        def load_state_dict(self, state):
            assert isinstance(state[0], torch.Tensor)
            self.state = {"order": state[0].tolist(), "at": state[1]}

    check_resumes(lambda: {"reader": WithTensors()}, tmp_path)


def test_grain_datasets(grain, tmp_path):
    source = grain.MapDataset.source(ROWS)

    def reshuffled():
        return source.shuffle(readers.current_pass()).batch(4)

    expected = by_hand([row for epoch in range(3) for row in source.shuffle(epoch)])
    batched = check_resumes(lambda: {"reader": reshuffled, "batch_size": None}, tmp_path / "a")
    assert_close(batched, expected)
    assert_close(check_resumes(lambda: {"reader": source}, tmp_path / "b"), by_hand(ROWS * 3))


def test_a_grain_loader_resumes_from_its_state(grain, tmp_path):
    read = []

    class Source(list):
        def __getitem__(self, at):
            read.append(at)
            return ROWS[at]

    def start():
        sampler = grain.samplers.IndexSampler(40, shuffle=True, num_epochs=3, seed=0)
        alone = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
        loader = grain.DataLoader(data_source=Source(ROWS), sampler=sampler, read_options=alone)
        read.clear()
        return {"reader": loader, "num_passes": 1}

    pool = check_resumes(start, tmp_path, STOPS[:3])
    assert len(read) == (30 - 18) * 4
    assert_close(pool, by_hand(start()["reader"]))


def test_a_hugging_face_table(datasets, tmp_path):
    table = datasets.Dataset.from_dict(COLUMNS)
    pool = check_resumes(lambda: {"reader": table}, tmp_path)
    assert_close(pool, by_hand(ROWS * 3))
    assert_identical(train(table.with_format("numpy")), pool)
    assert_identical(train(lambda: table.iter(4), batch_size=None), pool)
    assert np.allclose(infer(TOPOLOGY, pool, table), COLUMNS["x"] @ pool[W] + pool[B], atol=1e-6)


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_hugging_face_stream(datasets, shuffled, tmp_path):
    def start():
        stream = datasets.Dataset.from_dict(COLUMNS).to_iterable_dataset(num_shards=5)
        return {"reader": stream.shuffle(seed=0, buffer_size=6) if shuffled else stream}

    stream, samples = start()["reader"], []
    for epoch in range(3):
        stream.set_epoch(epoch)
        samples += stream
    assert samples[:40] != samples[40:80]
    assert_close(check_resumes(start, tmp_path), by_hand(samples))


def test_a_stream_resumes_from_its_state_and_is_whole_afterwards(datasets, tmp_path):
    read = []
    table = datasets.Dataset.from_dict(COLUMNS)
    stream = table.to_iterable_dataset(num_shards=5).map(lambda row: read.append(row) or row)
    train(stream, tmp_path, [stop_at(EndIteration, 8)], num_passes=1)
    read.clear()
    pool = train(stream, tmp_path, num_passes=1)
    assert len(read) < 20
    assert TRAINER.test(stream, TOPOLOGY, pool).num_samples == 40


@pytest.mark.parametrize("sample", [lambda x: {"x": x.tolist(), "text": "a"}, lambda x: (x,)])
def test_a_torch_batch_has_one_row_a_sample_whatever_the_samples_hold(torch, sample):
    # With axes of one length, no check of shapes would notice that they had changed places.
    cube = np.arange(27.0).reshape(3, 3, 3)
    model = from_function(
        lambda w, batch: w * batch["x"].sum((1, 2)),
        1.0,
        {"x": data_type.array((3, 3))},
        predict=lambda w, batch: w * batch["x"],
    )
    loader = torch.utils.data.DataLoader(list(map(sample, cube)), batch_size=3)
    np.testing.assert_array_equal(infer(model, parameters.create(model), loader), cube)
