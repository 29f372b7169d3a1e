"""Paddle's text printers, which now run on the host, outside the model that is trained."""

from oarlock.proto import ModelConfig


def drop_text_printers(stored: ModelConfig, current: ModelConfig) -> None:
    """Remove those that `current` lacks. They have no state and report nothing."""
    kept = {each.name for each in current.evaluators}
    for printer in [each for each in stored.evaluators if each.type == "seq_text_printer"]:
        if printer.name not in kept:
            stored.evaluators.remove(printer)
