"""A tokenizer's output is a reader as it is, and its padding never counts."""

import numpy as np
import pytest

from oarlock import infer, parameters, readers, topology
from oarlock.base.errors import DataError
from oarlock.topology import data_type
from oarlock.trainer import EndIteration, SGDTrainer, optimizer
from tests.trainer.checkpoints.runs import stop_at

IDS, PAD = data_type.array((None,), "int32"), 1
SENTENCES = [[5, 6, 7], [8], [2, 3, 4, 9]]


def sums(*names, **more):
    """A model that predicts the sum and the length of each field."""

    def predict(w, batch):
        parts = [(batch[name].values.sum(1), batch[name].mask.sum(1)) for name in names]
        return sum(
            w * each[:, None] * np.eye(2 * len(names))[at]
            for at, each in enumerate(each for pair in parts for each in pair)
        )

    inputs = dict.fromkeys(names, IDS) | more
    model = topology.from_function(lambda w, b: predict(w, b).sum(1), 1.0, inputs, predict=predict)
    return lambda rows, **options: infer(model, parameters.create(model), rows, **options).tolist()


def padded(values, filler=PAD, left=False):
    padding = [filler] * (4 - len(values))
    return padding + values if left else values + padding


def row(ids, left=False, prefix=""):
    return {
        f"{prefix}input_ids": padded(ids, left=left),
        f"{prefix}attention_mask": padded([1] * len(ids), 0, left),
        "text": "ignored",
    }


def test_padding_is_taken_off_samples_and_batches():
    found, expected = sums("input_ids"), [[18, 3], [8, 1], [18, 4]]
    for left in (False, True):
        rows = [row(each, left) for each in SENTENCES]
        assert found(rows) == expected
        assert found(readers.batch(rows, 3)) == expected
        batch = {key: np.array([each[key] for each in rows]) for key in rows[0]}
        assert found([batch], batch_size=None) == expected
    with pytest.raises(DataError, match="one row a sample in its 'attention_mask'"):
        found([batch | {"attention_mask": None}], batch_size=None)


def test_the_ids_may_have_another_name():
    found, sample = sums("ids"), row([5, 6])
    assert found([sample], feeding={"ids": "input_ids"}) == [[11, 2]]
    assert found([{"ids": sample.pop("input_ids"), **sample}]) == [[11, 2]]


def test_labels_are_cut_with_their_tokens_or_refused():
    found = sums("input_ids", "labels")
    for labels in (padded([5, 6]), padded([5, 6], -100), [5, 6]):
        assert found([row([5, 6]) | {"labels": labels}]) == [[11, 2, 11, 2]]
    for labels in ([5, 6, 7, 8], padded([5]), [5, 6, PAD, PAD, PAD]):
        with pytest.raises(DataError, match="sample 0 has padding.*'labels'.*without padding"):
            found([row([5, 6]) | {"labels": labels}])


def test_each_mask_has_its_own_fields():
    sample = row([5]) | row([2, 3, 4], prefix="decoder_") | {"labels": padded([3, 4, 9], -100)}
    assert sums("input_ids", "decoder_input_ids", "labels")([sample]) == [[5, 1, 9, 3, 16, 3]]


def test_a_model_that_takes_the_mask_gets_the_padding():
    assert sums("input_ids", attention_mask=IDS)([row([5, 6])]) == [[13, 4]]


def test_ids_of_a_fixed_size_cannot_lose_their_mask():
    inputs = {"input_ids": data_type.array(4, "int32")}
    model = topology.from_function(lambda w, batch: w * batch["input_ids"].sum(1), 1.0, inputs)
    trainer, pool = SGDTrainer(optimizer.Adam()), parameters.create(model)
    assert trainer.test([row([2, 3, 4, 9])], model, pool).cost == 18
    with pytest.raises(DataError, match="'input_ids' has a fixed size.*'attention_mask' an input"):
        trainer.test([row([5, 6])], model, pool)


@pytest.mark.slow
def test_a_table_trains_and_resumes_alike_in_every_form(tmp_path):
    datasets, transformers, torch = map(pytest.importorskip, ["datasets", "transformers", "torch"])
    words = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *"abcdef"]
    tokenizer = transformers.BertTokenizer({word: at for at, word in enumerate(words)})
    random = np.random.default_rng(0)
    texts = [" ".join(random.choice(words[5:], random.integers(1, 9))) for _ in range(24)]
    raw = datasets.Dataset.from_dict({"text": texts, "label": [at % 2 for at in range(24)]})

    def loss(table, batch):
        (ids, mask), types = batch["input_ids"], batch["token_type_ids"]
        mean = ((table[ids] + types.values) * mask).sum(1) / types.mask.sum(1)
        return (mean - batch["label"]) ** 2

    inputs = {
        "input_ids": data_type.integer_value_sequence(len(words)),
        "token_type_ids": data_type.integer_value_sequence(2),
        "label": data_type.integer_value(2),
    }
    model = topology.from_function(loss, np.zeros(len(words)), inputs)

    def trained(reader, **options):
        pool = parameters.create(model)
        trainer = SGDTrainer(optimizer.Momentum(0.5))
        trainer.train(reader, model, pool, 2, batch_size=4, progress=False, **options)
        return model.trained(pool)

    def tokenized(**options):
        return raw.map(lambda rows: tokenizer(rows["text"], **options), batched=True)

    def shuffled(table):
        return lambda: table.shuffle(seed=readers.current_pass())

    expected = np.zeros(len(words))
    for number in range(2):
        for batch in tokenized().shuffle(seed=number).iter(4):
            shares = np.array([np.bincount(e, minlength=11) / len(e) for e in batch["input_ids"]])
            expected -= 0.5 * 2 * (shares @ expected - batch["label"]) @ shares / 4
    plain = trained(shuffled(tokenized()))
    np.testing.assert_allclose(plain, expected, atol=1e-6)

    right, left = (tokenized(padding=True, padding_side=side) for side in ("right", "left"))
    collate = transformers.DataCollatorWithPadding(tokenizer)

    def loaded(table, **options):
        return lambda: torch.utils.data.DataLoader(shuffled(table)(), 4, **options)

    ways = [
        *(shuffled(t.with_format(f)) for t in (tokenized(), left) for f in ("numpy", "torch")),
        shuffled(right),
        loaded(right),
        loaded(tokenized().remove_columns("text"), collate_fn=collate),
    ]
    for at, reader in enumerate(ways):
        feeding = {name: name for name in inputs} | ({"label": "labels"} if at == 6 else {})
        options = {"checkpoint": tmp_path / str(at), "feeding": feeding}
        stopped = trained(reader, event_handler=stop_at(EndIteration, 8), **options)
        assert not np.array_equal(stopped, plain)
        np.testing.assert_array_equal(trained(reader, **options), plain)

    for decorated in (lambda t: readers.shuffle(t, 24), lambda t: readers.bucket(t, 4)):
        np.testing.assert_array_equal(
            trained(decorated(tokenized().with_format("torch"))), trained(decorated(tokenized()))
        )
