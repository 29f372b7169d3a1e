"""The forms that samples and batches may take, and those that are refused."""

from collections import namedtuple

import numpy as np
import pytest

from oarlock import ArgumentError, DataError, infer, parameters, readers
from oarlock.topology import data_type, layer, parse_network
from oarlock.trainer import SGDTrainer, optimizer
from tests.trainer.models import assert_identical, classifier, classifier_samples

SAMPLES = classifier_samples(10)
XS, LABELS = (np.array([sample[name] for sample in SAMPLES]) for name in ("x", "label"))
PAIRS = list(zip(XS, LABELS, strict=True))
SPANS = [slice(0, 4), slice(4, 8), slice(8, 10)]
Swapped = namedtuple("Swapped", "label x")
TRAINER = SGDTrainer(optimizer.Momentum(0.1))


def trained(reader, batch_size=4, **options):
    topology, pool = classifier()
    TRAINER.train(reader, topology, pool, batch_size=batch_size, **options)
    return pool


def reusing_one_sample():
    sample = {"x": np.zeros(5, "f"), "label": np.zeros(1, int)}
    for sample["x"][:], sample["label"][0] in PAIRS:
        yield sample


def reusing_one_batch():
    xs, labels = np.zeros((4, 5), "f"), np.zeros(4, np.int32)
    for span in SPANS:
        count = len(XS[span])
        xs[:count], labels[:count] = XS[span], LABELS[span]
        yield xs[:count], labels[:count]


FORMS = {
    "tuples": (PAIRS, {}),
    "lists of Python numbers": ([[x.tolist(), float(label)] for x, label in PAIRS], {}),
    "spare keys": ([{**sample, "id": "a"} for sample in SAMPLES], {}),
    "named tuples": ([Swapped(label, x) for x, label in PAIRS], {}),
    "other dtypes and strides": ([(np.repeat(x, 2).astype(">f8")[::2], [y]) for x, y in PAIRS], {}),
    "strided float32": ([(np.repeat(x, 2)[::2], y) for x, y in PAIRS], {}),
    "forms in turn": (
        [(x[None], float(y)) if at % 3 == 1 else (x, y) for at, (x, y) in enumerate(PAIRS)],
        {},
    ),
    "a batch among samples": ([*PAIRS[:4], readers.Batch(PAIRS[4:8]), *PAIRS[8:]], {}),
    "feeding list": ([(y, "id", x) for x, y in PAIRS], {"feeding": ["label", "id", "x"]}),
    "feeding positions": ([(y, x) for x, y in PAIRS], {"feeding": {"x": 1, "label": 0}}),
    "feeding keys": ([{"a": x, "b": y} for x, y in PAIRS], {"feeding": {"x": "a", "label": "b"}}),
    "one reused sample": (reusing_one_sample, {}),
    "readers.batch": (readers.buffered(readers.batch(SAMPLES, 4), 2), {"batch_size": 32}),
    "lists of samples": ([PAIRS[span] for span in SPANS], {"batch_size": None}),
    "ready dicts": ([{"x": XS[s], "label": LABELS[s, None]} for s in SPANS], {"batch_size": None}),
    "ready lists": ([[np.asfortranarray(XS[s]), LABELS[s]] for s in SPANS], {"batch_size": None}),
    "one reused batch": (reusing_one_batch, {"batch_size": None}),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_trains_alike(form):
    reader, options = FORMS[form]
    assert_identical(trained(reader, **options), trained(SAMPLES))


def test_numbers_of_another_type_are_converted_and_not_read_as_float32():
    whole = [(np.int32(x * 3), y) for x, y in PAIRS]
    assert_identical(trained(whole), trained([(np.float32(x), y) for x, y in whole]))


def test_a_long_run_of_one_reused_sample_trains_as_its_ready_batches_do():
    """Bursts read whole blocks of batches in place, also after a short batch has shifted them."""
    sizes = [2] * 37 + [1, 3] + [2] * 90 + [1]
    samples = classifier_samples(sum(sizes))
    batches = [samples[end - size : end] for size, end in zip(sizes, np.cumsum(sizes), strict=True)]

    def reader():
        buffer = np.zeros(5, "f")
        for batch in batches:
            if len(batch) == 3:
                yield readers.Batch(batch)
            for sample in batch if len(batch) < 3 else ():
                buffer[:] = sample["x"]
                yield {**sample, "x": buffer}

    assert_identical(trained(reader, 2), trained(batches, None))


BAD_VALUES = [
    ("x", np.ones(4, "f"), r"has 4 value\(s\).* needs 5"),
    ("x", 1.0, r"has 1 value\(s\).* needs 5"),
    ("x", [1, 2, None, 4, 5], "needs 5 real number"),
    ("x", ["1", "2", "3", "4", "5"], "needs 5 real number"),
    ("x", [[1, 2], [3, 4, 5]], "needs 5 real number"),
    ("x", np.ones(5, complex), "complex128"),
    ("x", np.ma.masked_equal([1, 2, 3, 4, 5], 3), "masked values"),
    ("label", 3, r"is 3, which is out of range: integer_value\(3\) takes 0 to 2"),
    ("label", 2**31 + 1, "is 2147483649, which is out of range"),
    ("label", -1, "is -1, which is out of range"),
    ("label", np.int64(2**32), "is 4294967296, which is out of range"),
    ("label", np.ma.masked_array(1, mask=True), "masked values"),
    ("label", 1.5, "is 1.5, but .* whole number"),
    ("label", float("nan"), "is nan, but .* whole number"),
    ("label", [0, 1, 0], "not a one-hot vector"),
    ("label", "1", "needs one whole number"),
]


@pytest.mark.parametrize("form", ["dicts", "tuples", "readers.batch", "ready"])
@pytest.mark.parametrize(("field", "value", "message"), BAD_VALUES)
def test_a_bad_value_is_refused_with_field_pass_and_sample(form, field, value, message):
    def samples():
        for at, sample in enumerate(SAMPLES):
            yield {**sample, field: value} if (readers.current_pass(), at) == (1, 6) else sample

    def ready():
        for batch in readers.batch(samples, 4)():
            yield {name: [sample[name] for sample in batch] for name in ("x", "label")}

    reader = {
        "dicts": samples,
        "tuples": lambda: (tuple(sample.values()) for sample in samples()),
        "readers.batch": readers.batch(samples, 4),
        "ready": ready,
    }[form]
    with pytest.raises(DataError, match=f"pass 1 .* field '{field}' of sample 6 .*{message}"):
        trained(reader, batch_size=None if form == "ready" else 4, num_passes=2)


@pytest.mark.parametrize(
    ("reader", "options", "message"),
    [
        (
            [*SAMPLES, {"x": XS[0], "lable": 1}],
            {},
            "pass 0 .* sample 10 has no field 'label'.*'lable'",
        ),
        ([(XS[0],)], {}, "sample 0 has 1 field.* lacks 'label'"),
        ([(XS[0], 1, 2)], {}, "has 3 field.*feeding="),
        ([(XS[0], 1)], {"feeding": {"x": 0, "label": 2}}, "takes field 'label' from 2"),
        ([XS[0]], {}, "must be a dict or a tuple"),
        ([(XS, LABELS)], {}, "batch_size=None"),
        ([SAMPLES], {}, "batch_size=None"),
        (SAMPLES, {"batch_size": None}, "must yield whole batches"),
        ([(XS, LABELS[:9])], {"batch_size": None}, "'x': 10, 'label': 9"),
        ([[[1.0] * 5, [1]]], {"batch_size": None}, "a list of lists"),
        ([], {}, "no samples in pass 0"),
        (SAMPLES, {"test_data_reader": [(XS[0], 7)]}, "test data after pass 0, field 'label'"),
    ],
)
def test_a_bad_sample_or_batch_is_refused(reader, options, message):
    with pytest.raises(DataError, match=message):
        trained(reader, **options)


def test_a_reader_that_returns_a_spent_generator_is_refused():
    spent = iter(SAMPLES)
    with pytest.raises(DataError, match="no samples in pass 1.*start afresh"):
        trained(lambda: spent, num_passes=2)


@pytest.mark.parametrize("feeding", [["x"], ["x", "label", "x"], {"x": -1, "label": 0}, "x"])
def test_bad_feeding_is_refused(feeding):
    with pytest.raises(ArgumentError, match="feeding"):
        trained(PAIRS, feeding=feeding)


def test_an_image_with_its_channels_last_is_refused():
    image = layer.data("image", data_type.dense_vector(3 * 4 * 5), height=4, width=5)
    topology = parse_network(layer.addto(image))
    pool, pixels = parameters.create(topology), np.arange(60.0).reshape(3, 4, 5)
    np.testing.assert_array_equal(infer(topology, pool, [pixels, pixels.ravel()]), [pixels] * 2)
    for batch_size, item in (
        (4, pixels.transpose(1, 2, 0)),
        (None, pixels.transpose(1, 2, 0)[None]),
    ):
        with pytest.raises(DataError, match=r"shape \(4, 5, 3\).* channels, height, width"):
            infer(topology, pool, [item], batch_size=batch_size)
