"""PyTorch's linear layers with oneDNN's float32 products, where it would take MKL's.

On AMD's processors that is over twice as fast. PyTorch has no setting for it in float32.
"""

import torch
from torch import nn
from torch.compiler import is_compiling


def _forward(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, w, bias, "none", [], "")


def _backward(
    d_y: torch.Tensor, x: torch.Tensor, w: torch.Tensor, for_x: bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    d_y = d_y.contiguous()
    d_x = _forward(d_y, w.T, None) if for_x else x.new_empty(0)
    # Of oneDNN's ways to the weights' gradient, this one copies nothing but the result.
    _, d_w, d_bias = torch.ops.aten.convolution_backward(
        *(each.view(1, len(each), 1, -1).permute(0, 3, 1, 2) for each in (d_y, x)),
        w[:, :, None, None],
        *([len(w)], [1, 1], [0, 0], [1, 1], False, [0, 0], 1, [False, True, True]),
    )
    return d_x, d_w.view(w.shape), d_bias


# As operators, which torch.compile calls as they are. Without it they would only add time.
_forward_operator = torch.library.custom_op("benchmarks::forward", _forward, mutates_args=())
_backward_operator = torch.library.custom_op("benchmarks::backward", _backward, mutates_args=())
_forward_operator.register_fake(lambda x, w, bias: x.new_empty(len(x), len(w)))


@_backward_operator.register_fake
def _(d_y, x, w, for_x):
    return x.new_empty(x.shape if for_x else 0), torch.empty_like(w), w.new_empty(len(w))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context, x, w, bias):
        context.save_for_backward(x, w)
        return (_forward_operator if is_compiling() else _forward)(x, w, bias)

    @staticmethod
    def backward(context, d_y):
        for_x = context.needs_input_grad[0]
        backward = _backward_operator if is_compiling() else _backward
        d_x, d_w, d_bias = backward(d_y, *context.saved_tensors, for_x)
        return d_x if for_x else None, d_w, d_bias


class _Linear(nn.Linear):
    def forward(self, x):
        rows = x.reshape(-1, self.in_features).contiguous()
        return _Product.apply(rows, self.weight, self.bias).view(*x.shape[:-1], -1)


def use_onednn(model):
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = _Linear
