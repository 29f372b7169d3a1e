"""Paddle's own configs of mixed and the small layers compile, and its book's models train."""

import numpy as np
import pytest

from oarlock import ConfigError, parameters, topology
from oarlock.topology import data_type
from oarlock.topology.data_type import dense_vector, integer_value, integer_value_sequence
from oarlock.trainer import CompleteTrainOneBatch, SGDTrainer, optimizer

WORDS = ("firstw", "secondw", "thirdw", "fourthw", "fifthw")
BOOK = {
    "book_04_word2vec": dict.fromkeys(WORDS, integer_value(2073)),
    "book_05_recommender": {
        "user_id": integer_value(6041),
        "gender_id": integer_value(2),
        "age_id": integer_value(7),
        "job_id": integer_value(21),
        "movie_id": integer_value(3953),
        "category_id": data_type.sparse_binary_vector(18),
        "movie_title": integer_value_sequence(5174),
        "score": dense_vector(1),
    },
    "book_06_text_cnn": {"word": integer_value_sequence(5147), "label": integer_value(2)},
}


def made_up(random, type):
    if type.type == data_type.DENSE:
        return random.uniform(-4, 4, type.dim)
    if type.type == data_type.INTEGER and not type.seq_type:
        return int(random.integers(type.dim))
    return random.choice(type.dim, random.integers(1, 8), replace=False).tolist()


@pytest.mark.parametrize("name", BOOK)
def test_a_model_of_the_book_trains(name, shared):
    config, types = topology.load(shared(f"corpus/paddle/parsed/{name}.protostr")), BOOK[name]
    random, costs = np.random.default_rng(0), []
    samples = [{field: made_up(random, type) for field, type in types.items()} for _ in range(16)]

    def record(event):
        if isinstance(event, CompleteTrainOneBatch):
            costs.append(event.cost)

    SGDTrainer(optimizer.Adam(0.003)).train(
        lambda: iter(samples),
        config,
        parameters.create(config, seed=0),
        num_passes=30,
        event_handler=record,
        batch_size=16,
        data_types=types,
    )
    assert costs[-1] < costs[0] / 2


RUNNABLE = {
    "test_clip_layer": {},
    "test_factorization_machine": {"data": data_type.sparse_float_vector(1024)},
    "test_l2_distance_layer": {},
    "test_multiplex_layer": {"index": integer_value(3)},
    "test_ntm_layers": {},
    "test_prelu_layer": {},
    "test_resize_layer": {},
    "test_row_l2_norm_layer": {},
    "util_layers": {},
}


def load(shared, name):
    return topology.load(shared(f"corpus/paddle/protostr/{name}.protostr"))


@pytest.mark.parametrize("name", RUNNABLE)
def test_a_config_compiles(name, shared):
    topology.compile(load(shared, name), RUNNABLE[name])


def test_projections_compiles_but_for_its_table_of_real_numbers(shared):
    config = load(shared, "projections")
    types = {
        "test": integer_value_sequence(100),
        "img": data_type.dense_vector_sequence(1024),
        "filter": data_type.dense_vector_sequence(576),
    }
    with pytest.raises(ConfigError, match=r"'__mixed_1__'.*needs one integer a row"):
        topology.compile(config, types)
    table = next(conf for conf in config.layers if conf.name == "__mixed_1__")
    table.inputs[0].proj_conf.type = "fc"
    topology.compile(config, types)


@pytest.mark.parametrize("nesting", range(3))
@pytest.mark.parametrize(
    ("name", "field", "size"),
    [("test_expand_layer", "data", 30), ("test_sequence_pooling", "dat_in", 100)],
)
def test_a_config_that_reads_one_field_at_two_nestings_is_refused(
    name, field, size, nesting, shared
):
    types = {field: dense_vector(size, nesting)}
    if name == "test_expand_layer":
        types["data_seq"] = dense_vector(size, 2)
    with pytest.raises(ConfigError, match=f"needs .*, but its input '{field}' is"):
        topology.compile(load(shared, name), types)


def test_the_maxout_layers_compile(shared):
    config = load(shared, "test_maxout")
    last = max(at for at, conf in enumerate(config.layers) if conf.type == "maxout")
    del config.layers[last + 1 :]
    config.output_layer_names[:] = [config.layers[last].name]
    topology.compile(config)
