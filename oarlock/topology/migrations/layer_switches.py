"""Switches that the builders set today, and that the first release did not have."""

from oarlock.proto import ModelConfig


def add_layer_switches(stored: ModelConfig, current: ModelConfig) -> None:
    """Give layers and generators the switches that their namesakes in `current` have."""
    for switch in ("single_row_uses_averages", "weighs_by_valid_labels"):
        layers = {each.name for each in current.layers if getattr(each, switch)}
        for layer in stored.layers:
            if layer.name in layers:
                setattr(layer, switch, True)
    groups = {each.name for each in current.sub_models if each.generator.keeps_best_finished}
    for group in stored.sub_models:
        if group.name in groups and group.HasField("generator"):
            group.generator.keeps_best_finished = True
