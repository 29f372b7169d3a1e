"""The manual's table of what runs, against the registries and Paddle's own configs."""

import re
import runpy
from pathlib import Path

import pytest

from oarlock import ConfigError, topology
from oarlock.topology.kinds.base import KINDS

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "paddle_table.py"))
PAGE = SCRIPT["PAGE"].read_text(encoding="utf-8")
RUNS = {
    (family, type): runs == "yes"
    for family, type, runs in re.findall(r"^\| (\w+) \| `(.+?)` \| (yes|no)", PAGE, re.MULTILINE)
}


@pytest.fixture
def configs(shared):
    folders = (shared(f"corpus/paddle/{name}") for name in ("protostr", "parsed"))
    return [topology.load(path) for each in folders for path in sorted(each.glob("*.protostr"))]


def test_the_page_is_fresh():
    assert SCRIPT["fresh_page"]() == PAGE, "Run make paddle-table."


def test_every_type_in_paddles_configs_is_listed(configs):
    used = {("evaluator", each.type) for config in configs for each in config.evaluators}
    for conf in (conf for config in configs for conf in config.layers):
        used.add(("layer", conf.type))
        used |= {("operator", each.type) for each in conf.operator_confs}
        used |= {("projection", each.proj_conf.type) for each in conf.inputs if each.proj_conf.type}
    assert used - RUNS.keys() == set()


def test_only_types_whose_maths_is_not_given_do_not_run(shared):
    text = shared("specs/paddle.md").read_text(encoding="utf-8")
    undescribed = set(re.findall(r"`(.+?)`", text.split("Not described here")[1].split("#")[0]))
    absent = {type for (_, type), runs in RUNS.items() if not runs}
    assert absent == undescribed - KINDS.keys()


def test_a_config_that_cannot_run_names_the_layer_and_its_type(configs):
    refused = 0
    for config in configs:
        if culprits := [conf for conf in config.layers if not RUNS["layer", conf.type]]:
            with pytest.raises(ConfigError, match="has a type that oarlock cannot run") as caught:
                topology.compile(config)
            assert any(f"{conf.name!r} ({conf.type})" in str(caught.value) for conf in culprits)
            refused += 1
    assert refused >= 10
