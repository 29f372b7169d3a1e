"""Switches that the builders set today, and that the first release did not have."""

from oarlock.proto import ModelConfig


def add_layer_switches(stored: ModelConfig, current: ModelConfig) -> None:
    """Give batch norms and generators the switches that their namesakes in `current` have."""
    layers = {each.name for each in current.layers if each.single_row_uses_averages}
    for layer in stored.layers:
        if layer.name in layers:
            layer.single_row_uses_averages = True
    groups = {each.name for each in current.sub_models if each.generator.keeps_best_finished}
    for group in stored.sub_models:
        if group.name in groups and group.HasField("generator"):
            group.generator.keeps_best_finished = True
