"""Bringing what a release stored up to what the same script builds today."""

from collections.abc import Callable

from oarlock.proto import ModelConfig
from oarlock.topology.migrations.crf_transitions import share_crf_transitions
from oarlock.topology.migrations.evaluator_rules import (
    add_evaluator_rules,
    follow_caffe_costs,
    follow_logits,
)
from oarlock.topology.migrations.layer_switches import add_layer_switches
from oarlock.topology.migrations.leaf_dtypes import add_leaf_dtypes
from oarlock.topology.migrations.text_printers import drop_text_printers

Migration = Callable[[ModelConfig, ModelConfig], None]
"""`f(stored, current)` edits `stored`, wherever it differs from `current` by the release alone."""

_MIGRATIONS: list[Migration] = [
    add_leaf_dtypes,
    add_layer_switches,
    share_crf_transitions,
    add_evaluator_rules,
    follow_logits,
    follow_caffe_costs,
    drop_text_printers,
]


def migrated(stored: ModelConfig, current: ModelConfig) -> ModelConfig:
    """A copy of `stored` that equals `current` if the same script built both."""
    result = ModelConfig()
    result.CopyFrom(stored)
    for migrate in _MIGRATIONS:
        migrate(result, current)
    return result
