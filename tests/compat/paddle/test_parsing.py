"""Running a config: what it can import, what it leaves behind, and how it fails."""

import sys
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import pytest

from oarlock.base.errors import ArgumentError, ConfigError, MissingFileError
from oarlock.compat.paddle import parse_config
from tests.compat.paddle.common import DIGITS_CONFIG

HEAD = "from paddle.trainer_config_helpers import *\nx = data_layer('x', 12)\n"


def parse(folder, text, args="", encoding="utf-8"):
    (folder / "config.py").write_bytes(text.encode(encoding))
    return parse_config(folder / "config.py", args)


def test_nothing_is_left_behind_and_a_helper_module_is_read_afresh(tmp_path):
    modules, path = set(sys.modules), list(sys.path)
    for size in (3, 4):
        helper = f"import paddle.trainer_config_helpers.layers as h\nh.data_layer('y', {size})"
        (tmp_path / "own_helper.py").write_text(helper)
        with pytest.raises(ConfigError, match="line 4: ZeroDivisionError"):
            parse(tmp_path, HEAD + "import own_helper\nrecurrent_group(lambda x: 1 / 0, x)")
        config = parse(tmp_path, HEAD + "import own_helper\nfc_layer(x, 2)").model_config
        assert [(each.name, each.size) for each in config.layers] == [
            ("x", 12),
            ("y", size),
            ("__fc_layer_0__", 2),
        ]
        assert (set(sys.modules), sys.path) == (modules, path)


def test_a_real_paddle_is_put_back_and_threads_do_not_mix(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "paddle", real := ModuleType("paddle"))
    first = parse(tmp_path, DIGITS_CONFIG)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(parse_config, [tmp_path / "config.py"] * 6)) == [first] * 6
    assert sys.modules["paddle"] is real


def test_arguments_and_the_habits_of_python_2(tmp_path):
    text = (
        HEAD
        + """
for _ in xrange(get_config_arg("depth", int, 1)):
    x = fc_layer(x, x.size / 2, bias_attr=get_config_arg("bias", bool, True))
"""
    )
    for args, sizes in (("", [72, 6]), ("depth=2, bias=0", [72, 18]), ({"bias": False}, [72])):
        assert [each.size for each in parse(tmp_path, text, args).model_config.parameters] == sizes
    with pytest.raises(ConfigError, match="depth=two is no int"):
        parse(tmp_path, text, "depth=two")
    with pytest.raises(ArgumentError, match="look like 'size=128"):
        parse(tmp_path, text, "depth")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_other_encodings_and_line_ends(tmp_path, encoding):
    text = "# -*- coding: utf-8 -*-\n" + HEAD + "fc_layer(x, 1, name='déjà')\n"
    assert (
        parse(tmp_path, text.replace("\n", "\r\n"), "", encoding).model_config.layers[1].name
        == "déjà"
    )


def test_settings_reach_later_parameters_that_have_no_value_of_their_own(tmp_path):
    text = (
        HEAD
        + """
fc_layer(x, 1, bias_attr=False)
settings(8, learning_method=MomentumOptimizer(0.9), regularization=L2Regularization(0.1),
         gradient_clipping_threshold=5, model_average=ModelAverage(0.5, 100))
fc_layer(x, 1, bias_attr=ParamAttr(l2_rate=0, momentum=0.5, initial_min=1, initial_max=2))
"""
    )
    config = parse(tmp_path, text)
    found = [
        (e.momentum, e.decay_rate, e.gradient_clipping_threshold)
        for e in config.model_config.parameters
    ]
    assert found == [(0, 0, 0), (0.9, 0.1, 5), (0.5, 0, 5)]
    bias, rule = config.model_config.parameters[2], config.opt_config
    assert (bias.initial_strategy, bias.initial_mean, bias.initial_std) == (1, 1.5, 0.5)
    assert (rule.batch_size, rule.average_window, rule.max_average_window) == (8, 0.5, 100)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("print 'old'", "A config must be Python 3"),
        ("fc_layer(x, 2, act='relu')", r"like TanhActivation\(\)"),
        ("fc_layer(x, 2.5)", "size must be a whole number"),
        ("fc_layer(x, 2, sise=3)", "TypeError: .*'sise'"),
        ("fc_layer(x, 2, name='x')", "Two layers are named 'x'"),
        ("fc_layer('x', 2)", "input must be a layer"),
        ("row_conv_layer(x, 2)", "cannot run Paddle's row_conv_layer"),
        ("x + fc_layer(x, 2)", "sizes 12 and 2"),
        ("x * x", "needs the size 1"),
        ("x - 'one'", "a number or another layer"),
        ("HookAttr('dpruning')", "A hook's type"),
        ("ParamAttr(update_hooks='pruning')", "A hook is like"),
        (
            "[fc_layer(x, n, param_attr=ParamAttr('w')) for n in (2, 3)]",
            "'w' is shared with shapes",
        ),
        ("img_conv_layer(x, 3, 2)", "Give num_channels"),
        ("img_conv_layer(x, 3, 2, num_channels=5)", "not 5 channel"),
        ("img_conv_layer(x, 3, 2, num_channels=3)", "window of 3 does not fit 2"),
        ("img_pool_layer(x, 2, num_channels=3, pool_type=SumPooling())", "cannot pool images"),
        ("scaling_layer(x, x, layer_attr=ExtraAttr(drop_rate=0.5))", "applies no dropout"),
        ("lstmemory(x, size=12)", "4 times its size"),
        ("mixed_layer(input=x)", "needs projections"),
        ("mixed_layer(3, identity_projection(x))", r"terms of the sizes \[3, 12\]"),
        ("fc_layer(mixed_layer(3), 2)", "unfinished"),
        ("classification_cost(fc_layer(x, 2), x)", "SoftmaxActivation"),
        ("memory('m', 2)", "inside the step"),
        ("recurrent_group(lambda y: fc_layer([x, y], 2), x)", "StaticInput"),
        ("recurrent_group(lambda y: fc_layer(memory('m', 2), 2), x)", "needs a layer of size 2"),
    ],
)
def test_a_fault_names_its_line(tmp_path, line, complaint):
    with pytest.raises(ConfigError, match=f"config.py, line 3: .*{complaint}"):
        parse(tmp_path, HEAD + line)


def test_a_missing_file_and_a_missing_output(tmp_path):
    with pytest.raises(MissingFileError, match="absent.py"):
        parse_config(tmp_path / "absent.py")
    with pytest.raises(ConfigError, match="There is no layer 'xx'"):
        parse(tmp_path, HEAD + "Outputs('xx')")
