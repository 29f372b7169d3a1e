"""The checks that every case of the catalogue gets, and that nothing lacks a case."""

from unittest import mock

import jax
import numpy as np
import pytest

from oarlock import topology
from oarlock.topology import evaluator, layer
from oarlock.topology.compiler.activations import ACTIVATION_NAMES, ACTIVATIONS
from oarlock.topology.compiler.compiled import run_layers
from oarlock.topology.compiler.graph import Graph
from oarlock.topology.functions.kinds import Custom
from oarlock.topology.groups.group import Group
from oarlock.topology.groups.step import Agent
from oarlock.topology.kinds.base import KINDS, is_built_in
from oarlock.topology.kinds.mixed.terms import PROJECTIONS
from oarlock.topology.metrics import METRIC_KINDS
from tests.topology.catalogue import CASES, METRIC_CASES
from tests.topology.catalogue.case import by_key, conf_of, packed
from tests.topology.catalogue.checks import check_case, check_neighbours, widened


def each_of(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def first_of_each_kind_quickly(cases):
    """A further case of the same type, activation and projection is slow."""
    seen, marked = set(), []
    for case in cases:
        conf = conf_of(case.config())
        kind = conf.type, conf.active_type, *(each.proj_conf.type for each in conf.inputs[:1])
        marked.append(pytest.param(case, marks=[pytest.mark.slow] * (kind in seen), id=case.name))
        seen.add(kind)
    return pytest.mark.parametrize("case", marked)


@first_of_each_kind_quickly(CASES)
def test_output_and_gradients_match_the_reference(case):
    check_case(case)


def has_sequences(case):
    return any(conf.input_type.seq_type for conf in case.config().layers)


AMONG_NEIGHBOURS = [case for case in CASES if has_sequences(case) and not case.mixes_samples]


@first_of_each_kind_quickly(AMONG_NEIGHBOURS)
def test_a_sample_does_not_depend_on_its_neighbours(case):
    check_neighbours(case)


def test_every_sequence_layer_is_checked_among_neighbours():
    confs = [conf for case in AMONG_NEIGHBOURS for conf in case.config().layers]
    covered = {KINDS[conf.type] for conf in confs}
    covered |= {PROJECTIONS.get(each.proj_conf.type) for conf in confs for each in conf.inputs}
    kinds = {*filter(is_built_in, KINDS.values()), *PROJECTIONS.values()}
    # These two refuse sequences that are fed.
    exempt = {KINDS["resize"], KINDS["trans"]}
    assert {
        kind for kind in kinds if not (kind.rowwise or issubclass(kind, Custom))
    } - covered == exempt


@each_of(METRIC_CASES)
def test_metric_matches_the_reference_and_adds_up_over_batches(case):
    graph = Graph(case.config())
    params, batch = case.draw(graph.config)
    ((name, metric),) = graph.metrics.items()

    def statistics(batch):
        values = run_layers(graph, graph.vertices, params, batch, training=False, key=None).values
        return metric.statistics(metric.paired([values[each] for each in metric.conf.input_layers]))

    parts = [{k: field[part] for k, field in batch.items()} for part in (slice(2), slice(2, None))]
    whole, *pieces = jax.jit(lambda each: list(map(statistics, each)))(
        [packed(graph.config, each) for each in (batch, *parts)]
    )
    expected = pytest.approx(case.reference(widened(by_key(params, batch))), rel=1e-6, nan_ok=True)
    assert metric.width is None or whole.shape == (metric.width,)
    joined = np.concatenate(pieces) if metric.width is None else np.float64(pieces).sum(axis=0)
    assert metric.results(name, np.float64(whole)) == expected
    assert metric.results(name, np.float64(joined)) == expected


@each_of(CASES + METRIC_CASES)
def test_config_survives_text_and_binary(case, tmp_path):
    config = case.config()
    for path in (tmp_path / "model.pbtxt", tmp_path / "model.pb"):
        topology.save(config, path)
        assert topology.load(path) == config


def test_case_names_are_unique():
    names = [case.name for case in CASES + METRIC_CASES]
    assert len(set(names)) == len(names)


def test_every_layer_type_has_a_case():
    built_in = {name for name, kind in KINDS.items() if is_built_in(kind)}
    configs = [case.config() for case in CASES]
    covered = {conf_of(config).type for config in configs}
    # A group and its agents only work together, and no more than one of them can be "out".
    types = {conf.type for config in configs for conf in config.layers}
    covered |= {type for type in types if KINDS[type] in (Agent, Group)}
    # Kinds that hold a user's function are checked in functions/.
    assert {name for name in built_in - covered if not issubclass(KINDS[name], Custom)} == set()


def test_every_activation_has_a_case():
    covered = {conf_of(case.config()).active_type or "linear" for case in CASES}
    assert set(ACTIVATION_NAMES) - covered == set()


def test_every_metric_kind_has_a_case():
    covered = {conf.type for case in METRIC_CASES for conf in case.config().evaluators}
    # This one comes with a user's function, and is checked in functions/.
    assert METRIC_KINDS.keys() - covered == {"weighted_mean"}


@pytest.mark.parametrize(("module", "cases"), [(layer, CASES), (evaluator, METRIC_CASES)])
def test_every_builder_has_a_case(module, cases):
    spies = {name: mock.Mock(wraps=getattr(module, name)) for name in module.__all__}
    with mock.patch.multiple(module, **spies):
        for case in cases:
            case.build()
    assert [name for name, spy in spies.items() if not spy.called and name != "custom"] == []


@pytest.mark.parametrize("fault", ["output", "gradient"])
def test_the_checks_notice_a_small_fault(fault, monkeypatch):
    def tanh(x):
        error = x if fault == "output" else x - jax.lax.stop_gradient(x)
        return jax.numpy.tanh(x) + 1e-4 * error

    monkeypatch.setitem(ACTIVATIONS, "tanh", tanh)
    with pytest.raises(AssertionError, match=f"tanh: {fault}"):
        check_case(next(case for case in CASES if case.name == "tanh"))
