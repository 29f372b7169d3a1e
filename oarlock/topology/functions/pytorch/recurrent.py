"""Recurrent layers as one operator of our own, for the time of an export.

Torch traces them step by step, which is slow and fixes the length, and cannot trace a packed
sequence, whose size depends on the data. Here a packed sequence stays padded: its `data` is
[steps, samples, ...], and its `batch_sizes` are a [steps, samples] mask.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch.nn.utils.rnn import PackedSequence

from oarlock.base.errors import ConfigError
from oarlock.topology.functions.aten import registry
from oarlock.topology.functions.pytorch.gradients import define_operator


def _shapes(cell: str, x: Any, starts: Any, *settings: Any) -> list[Any]:
    bidirectional = settings[-2]
    output = x.new_empty((*x.shape[:2], starts[0].shape[-1] * (1 + bidirectional)))
    return [output, *(each.new_empty(each.shape) for each in starts)]


_RECURRENT = define_operator(
    "recurrent(str cell, Tensor x, Tensor[] starts, Tensor[] weights, bool has_biases, int layers,"
    " float dropout, bool train, bool bidirectional, Tensor? mask) -> Tensor[]",
    _shapes,
)


def _with_jax(cell: str, *arguments: Any, key: Any) -> Any:
    *usual, mask = arguments
    return registry.OPERATORS[f"aten.{cell}.input"](*usual, False, mask=mask, key=key)


registry.OPERATORS[str(_RECURRENT)] = _with_jax
registry.RANDOM.add(str(_RECURRENT))


class _Padded:
    """The `data` of a packed sequence. It is no tensor, since its rows are not torch's."""

    def __init__(self, values: Any) -> None:
        self.values = values

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        raise ConfigError(
            "The module computes with the data of a PackedSequence, whose size depends on the "
            "lengths. Pass it to recurrent layers alone, and pad_packed_sequence for all else."
        )


def _pack(x: Any, lengths: Any, batch_first: bool) -> tuple[_Padded, Any]:
    x = x.transpose(0, 1) if batch_first else x
    return _Padded(x), torch.arange(x.shape[0])[:, None] < lengths


def _unpack(data: _Padded, mask: Any, batch_first: bool, value: float, steps: int) -> Any:
    x = data.values
    x = torch.where(mask.reshape(*mask.shape, *[1] * (x.ndim - 2)), x, value)
    x = torch.nn.functional.pad(x, [0, 0] * (x.ndim - 1) + [0, steps - x.shape[0]], value=value)
    return x.transpose(0, 1) if batch_first else x, mask.sum(0)


def _forward(layer: Any, input: Any, hx: Any = None) -> Any:
    is_packed, is_lstm = isinstance(input, PackedSequence), layer.mode == "LSTM"
    is_single = not is_packed and input.ndim == 2
    if is_packed:
        data, mask, order, restored = input
        x = data.values
    else:
        x = input[:, None] if is_single else input.transpose(0, 1) if layer.batch_first else input
        mask = order = restored = None
    layer.check_input(x, None)
    if hx is None:
        leading = layer.num_layers * (1 + layer.bidirectional), x.shape[1]
        sizes = [layer.proj_size or layer.hidden_size, *[layer.hidden_size] * is_lstm]
        starts = [x.new_zeros((*leading, size)) for size in sizes]
    else:
        starts = [each[:, None] if is_single else each for each in (hx if is_lstm else [hx])]
        starts = [each if order is None else each[:, order] for each in starts]
    weights = [getattr(layer, name) for name in layer._flat_weights_names]
    settings = layer.bias, layer.num_layers, layer.dropout, layer.training, layer.bidirectional
    output, *ends = _RECURRENT(layer.mode.lower(), x, starts, weights, *settings, mask)
    if is_packed:
        output = PackedSequence(_Padded(output), mask, order, restored)
        ends = [each if restored is None else each[:, restored] for each in ends]
    elif is_single:
        output, ends = output[:, 0], [each[:, 0] for each in ends]
    elif layer.batch_first:
        output = output.transpose(0, 1)
    return output, tuple(ends) if is_lstm else ends[0]


@contextmanager
def whole_recurrent_layers() -> Iterator[None]:
    """Within it, `nn.LSTM`, `nn.GRU` and `nn.RNN` call our operator."""
    with ExitStack() as stack:
        for layer in (torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN):
            stack.enter_context(mock.patch.object(layer, "forward", _forward))
        packing = mock.Mock(_pack_padded_sequence=_pack, _pad_packed_sequence=_unpack)
        stack.enter_context(mock.patch.object(torch.nn.utils.rnn, "_VF", packing))
        yield
