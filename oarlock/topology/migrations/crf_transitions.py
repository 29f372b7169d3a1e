"""The first release gave `crf_decoding` transitions of its own, which nothing trained."""

from oarlock.proto import ModelConfig
from oarlock.topology.builder.decoders import use_transitions


def share_crf_transitions(stored: ModelConfig, current: ModelConfig) -> None:
    """Have each such decoder read the transitions that its namesake in `current` reads."""
    before, now = _transitions(stored), _transitions(current)
    for decoder, parameter in now.items():
        if before.get(decoder) == f"_{decoder}.w0" != parameter:
            use_transitions(stored, decoder, parameter)


def _transitions(model: ModelConfig) -> dict[str, str]:
    decoders = [each for each in model.layers if each.type == "crf_decoding"]
    return {each.name: each.inputs[0].input_parameter_name for each in decoders}
