"""Each operator gives torch's values, dtypes and gradients."""

import inspect
from functools import partial

import jax
import pytest

from oarlock.topology.functions.aten import registry
from tests.topology.functions.aten import arrays, elementwise, layers
from tests.topology.functions.aten.calls import check, overload

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:.*(is in beta|is deprecated|with oneDNN):UserWarning"),
]

CALLS = [
    *elementwise.ARITHMETIC,
    *elementwise.PROMOTION,
    *elementwise.COMPARISON,
    *elementwise.ACTIVATIONS,
    *elementwise.SPECTRAL,
    *arrays.CREATION,
    *arrays.SHAPES,
    *arrays.INDEXING,
    *arrays.REDUCTIONS,
    *arrays.SORTING,
    *layers.PRODUCTS,
    *layers.LINEAR_ALGEBRA,
    *layers.LOSSES,
    *layers.NORMALIZATION,
    *layers.CONVOLUTION,
    *layers.POOLING,
    *layers.RESAMPLING,
    *layers.RECURRENT,
]


def each_of(calls):
    return pytest.mark.parametrize("call", calls, ids=lambda call: call.name[5:])


@pytest.fixture(autouse=True)
def torch():
    return pytest.importorskip("torch")


@each_of(CALLS)
def test_an_operator_gives_torchs_values_and_gradients(call):
    with jax.numpy_rank_promotion("raise"):
        check(call)


@each_of([*elementwise.PROMOTION, *arrays.CREATION, *CALLS[::12]])
def test_so_it_does_with_64_bits(call):
    with jax.enable_x64():
        check(call)


def test_every_core_operator_is_computed_or_refused_with_a_reason(torch):
    names = (each.split("::") for each in torch._C._dispatch_get_all_op_names())
    packets = {
        getattr(torch.ops.aten, name.split(".")[0]) for space, name in names if space == "aten"
    }
    overloads = (getattr(packet, each) for packet in packets for each in packet.overloads())
    core = {str(each) for each in overloads if torch.Tag.core in each.tags}
    assert len(core) > 150
    assert core - registry.OPERATORS.keys() - registry.REFUSED.keys() == set()
    assert not registry.OPERATORS.keys() & registry.REFUSED.keys()


def test_every_name_is_torchs_and_takes_the_keywords_of_its_schema():
    for name in registry.REFUSED:
        overload(name)
    unfit = []
    # Other tests, and the adapter, register operators of other libraries.
    ours = {name: it for name, it in registry.OPERATORS.items() if name.startswith("aten.")}
    for name, function in ours.items():
        schema = overload(name)._schema.arguments
        positional = [None for each in schema if not each.kwarg_only]
        named = {each.name: None for each in schema if each.kwarg_only}
        required = [None for each in schema if not (each.kwarg_only or each.has_default_value())]
        key = {"key": None} if name in registry.RANDOM else {}
        try:
            inspect.signature(function).bind(*positional, **named, **key)
            inspect.signature(function).bind(*required, **named, **key)
        except TypeError as error:
            unfit.append(f"{name}: {error}")
    assert unfit == []


def test_every_function_that_is_not_random_is_compared_with_torch():
    def code(name):
        function = registry.OPERATORS[name]
        return (function.func, function.args[-1]) if isinstance(function, partial) else function

    compared = {code(each.name) for each in CALLS}
    names = (
        {name for name in registry.OPERATORS if name.startswith("aten.")}
        - registry.RANDOM
        - {"aten.sym_size.int", "aten.sym_numel.default"}
    )
    assert {name for name in names if code(name) not in compared} == set()
