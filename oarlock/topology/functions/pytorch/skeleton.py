"""A module apart from its numbers."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from numpy.typing import NDArray

from oarlock.base.errors import ArgumentError
from oarlock.topology.functions.pytorch.copying import copied
from oarlock.topology.functions.pytorch.memory import own_tensor
from oarlock.topology.functions.pytorch.tensors import as_array

_LARGEST_CONSTANT = 1 << 22
"""In bytes. The pool also holds larger tensors that the `state_dict` leaves out."""


class Skeleton:
    """A copy of a module whose tensors have shapes and dtypes, but no values.

    Attributes:
        module: That copy. The tensors' memory is never touched, so the system does not provide it.
        tensors: Its tensors. A tied one is listed under its first name.
        ties: The first name of each tied tensor, with each further one.
        trained: The names of the parameters that require a gradient.
        constants: The values of the small buffers that are not in the `state_dict`.
    """

    def __init__(self, module: Any) -> None:
        _check(module)
        _check_shared_memory(module)
        self.tensors: dict[str, Any] = {}
        self.ties: set[tuple[str, str]] = set()
        self.trained: set[str] = set()
        self.constants: dict[str, NDArray[Any]] = {}
        self._names: dict[int, str] = {}
        saved = {id(each) for each in module.state_dict(keep_vars=True).values()}
        blanks: dict[int, Any] = {}
        for name, tensor in named_tensors(module):
            if id(tensor) in blanks:
                self.ties.add((self._names[id(blanks[id(tensor)])], name))
                continue
            blank = _like(tensor, torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu"))
            blanks[id(tensor)] = self.tensors[name] = blank
            self._names[id(blank)] = name
            if isinstance(tensor, torch.nn.Parameter):
                if tensor.requires_grad:
                    self.trained.add(name)
            elif id(tensor) not in saved and tensor.nbytes <= _LARGEST_CONSTANT:
                self.constants[name] = as_array(tensor)
        self.module = copied(module, blanks)

    def name_of(self, tensor: Any) -> str | None:
        """The name of one of `tensors`."""
        return self._names.get(id(tensor))

    def copy(self) -> Any:
        """Another module with the same tensors, which a call may change."""
        return copied(self.module, {id(each): each for each in self.tensors.values()})

    def filled(self, values: Callable[[str], Any]) -> Any:
        """A whole module. `values` gives an array by name, as `own_tensor` takes it."""
        tensors = {}
        for name, blank in self.tensors.items():
            tensor = own_tensor(values(name)) if blank.numel() else blank.detach()
            tensors[id(blank)] = _like(blank, tensor.to(blank.dtype).reshape(blank.shape))
        return copied(self.module, tensors)


def named_tensors(module: Any) -> Iterator[tuple[str, Any]]:
    """Parameters, buffers and tensors that are plain attributes, under every name."""
    for path, each in module.named_modules(remove_duplicate=False):
        plain = {k: v for k, v in vars(each).items() if torch.is_tensor(v) and v.is_leaf}
        for name, tensor in {**each._parameters, **each._buffers, **plain}.items():
            if tensor is not None:
                yield f"{path}.{name}" if path else name, tensor


def _like(tensor: Any, values: Any) -> Any:
    if isinstance(tensor, torch.nn.Parameter):
        values = torch.nn.Parameter(values, tensor.requires_grad)
    vars(values).update(vars(tensor))
    return values


def _check(module: Any) -> None:
    for name, tensor in named_tensors(module):
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise ArgumentError(
                f"The module's {name!r} has no values yet. Load its weights, or call a lazy module "
                "once, before from_torch."
            )
        if tensor.layout != torch.strided or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            raise ArgumentError(
                f"The module's {name!r} is a {type(tensor).__name__} of layout {tensor.layout}, "
                "but must be a plain dense tensor. Load the model without quantization or sharding."
            )
        if tensor._backward_hooks:
            raise _hooked(name)
    for path, each in module.named_modules():
        if isinstance(each, torch.jit.ScriptModule):
            raise ArgumentError(
                f"{module_name(path)} is TorchScript. Pass the Python module that it was made from."
            )
        if each._backward_hooks or each._backward_pre_hooks:
            raise _hooked(path or type(module).__name__)


def _check_shared_memory(module: Any) -> None:
    """Torch moves such tensors together, where the pool would have two that drift apart."""
    starts: dict[tuple[int, int], tuple[str, Any]] = {}
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        at = tensor.untyped_storage()._cdata, tensor.storage_offset()
        first, other = starts.setdefault(at, (name, tensor))
        is_trained = tensor.requires_grad or other.requires_grad
        if other is not tensor and is_trained and tensor.numel() and other.numel():
            raise ArgumentError(
                f"The module's {first!r} and {name!r} are two tensors in the same memory, which "
                "would not stay equal here. To tie them, assign the same Parameter to both, or "
                "transpose it in forward. To part them, clone one."
            )


def _hooked(name: str) -> ArgumentError:
    return ArgumentError(
        f"{name!r} has a backward hook, which would never be called, since JAX computes the "
        "gradients. Remove it. To change a gradient, use a torch.autograd.Function."
    )


def module_name(path: str) -> str:
    """How an error message starts."""
    return f"The module {path!r}" if path else "The module"
