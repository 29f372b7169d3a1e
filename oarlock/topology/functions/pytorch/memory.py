"""Holding a module's weights without a second copy, and safe from later changes to the module."""

import ctypes
import mmap
import sys
import weakref
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from oarlock.topology.functions.pytorch.tensors import as_tensor, numpy_dtype

_ALIGNMENT = 64
"""JAX's CPU backend uses an array where it lies if its address is a multiple of this."""

_MADV_PAGEOUT = 21

_snapshots: weakref.WeakValueDictionary[Hashable, "_Snapshot"] = weakref.WeakValueDictionary()


class _Snapshot:
    """The bytes of a tensor as they are now, for NumPy to read.

    Torch's lazy clone is copy-on-write: whoever writes to the original first gets new memory.
    """

    def __init__(self, tensor: Any) -> None:
        self.tensor = None
        is_usable = tensor.is_contiguous() and not tensor.const_data_ptr() % _ALIGNMENT
        # A storage that NumPy has a view of is not resizable, and that view could write to it.
        if tensor.is_cpu and is_usable and tensor.untyped_storage().resizable():
            # It is refused for memory that torch does not own, such as shared memory.
            with suppress(RuntimeError):
                self.tensor = torch._lazy_clone(tensor)
        if self.tensor is None:
            self.tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
            _page_out(tensor)
        address = self.tensor.const_data_ptr()
        self.__array_interface__ = {
            "version": 3,
            "data": (address, True),
            "shape": (tensor.nbytes,),
            "typestr": "|u1",
        }
        _snapshots[address, tensor.nbytes, numpy_dtype(tensor.dtype)] = self


def _page_out(tensor: Any) -> None:
    """`from_pretrained` maps a file, whose pages would stay in memory beside the copy of them.

    This is advice: the tensor keeps its values, and is read from the file again if it is used.
    """
    if sys.platform == "linux" and tensor.is_cpu and not tensor.untyped_storage().resizable():
        start, skipped = tensor.const_data_ptr(), tensor.const_data_ptr() % mmap.PAGESIZE
        span = ctypes.c_void_p(start - skipped), ctypes.c_size_t(tensor.nbytes + skipped)
        ctypes.CDLL(None).madvise(*span, _MADV_PAGEOUT)


def snapshot(tensor: Any) -> NDArray[Any]:
    """A tensor's values in a read-only array, which shares its memory where that is safe."""
    raw = np.asarray(_Snapshot(tensor.detach()))
    return raw.view(numpy_dtype(tensor.dtype)).reshape(tuple(tensor.shape))


def own_tensor(array: NDArray[Any]) -> Any:
    """A tensor that may be written to. It takes over a writable array, and shares a snapshot."""
    shared = _snapshots.get((array.ctypes.data, array.nbytes, array.dtype))
    if shared is not None and not array.flags.writeable:
        return torch._lazy_clone(shared.tensor)
    return as_tensor(np.require(array, requirements=["C", "W"]))
