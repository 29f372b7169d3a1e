"""Arrays that are lent for editing, and locked when the edits stop counting."""

import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray


class LentArray(np.ndarray[Any, np.dtype[Any]]):
    """An array that knows its views, since making an array read-only leaves them writable."""

    _views: weakref.WeakValueDictionary[int, "LentArray"]

    def __array_finalize__(self, source: Any) -> None:
        is_view = isinstance(source, LentArray) and self.base is not None
        self._views = source._views if is_view else weakref.WeakValueDictionary()
        self._views[id(self)] = self

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        if array is self:
            return self
        return array[()] if return_scalar else array.view(np.ndarray)

    def __repr__(self) -> str:
        return repr(self.view(np.ndarray))


def lock(array: NDArray[Any]) -> None:
    """Make an array read-only, and if it was lent, its views too."""
    for view in list(array._views.values()) if isinstance(array, LentArray) else ():
        if np.may_share_memory(view, array):
            view.flags.writeable = False
    array.flags.writeable = False


def unlock(array: LentArray) -> None:
    """Undo `lock`."""
    array.flags.writeable = True
    for view in list(array._views.values()):
        if np.may_share_memory(view, array):
            view.flags.writeable = True


def is_viewed(array: LentArray) -> bool:
    """Whether any view of a lent array is still in use."""
    return len(array._views) > 1
