"""What the loaders of other libraries offer, found by their methods, so that none is imported."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from oarlock.base.passes import current_pass
from oarlock.readers.seeking import has_method

_STATE_METHODS = (("get_state", "set_state"), ("state_dict", "load_state_dict"))
_FRAMES = (
    ("pandas", "DataFrame"),
    ("polars", "DataFrame"),
    ("pyarrow", "Table"),
    ("pyarrow", "RecordBatch"),
)


def announce_pass(loader: object) -> None:
    """Call `set_epoch`, by which Hugging Face's streams and torch's samplers vary their order."""
    if (number := current_pass()) is not None:
        for part in _parts(loader):
            if has_method(part, "set_epoch"):
                part.set_epoch(number)


def has_epochs(loader: object) -> bool:
    """Whether `announce_pass` has anything to tell it."""
    return any(has_method(part, "set_epoch") for part in _parts(loader))


def makes_batches(loader: object) -> bool:
    """Whether it is a torch DataLoader that groups its samples."""
    return getattr(loader, "batch_sampler", None) is not None


def mender_of(loader: object) -> Callable[[Any], Any]:
    """What gives every field of a DataLoader's batch its samples on the first axis."""
    default = getattr(sys.modules.get("torch.utils.data"), "default_collate", False)
    return _by_sample if getattr(loader, "collate_fn", None) is default else lambda batch: batch


def samples_first(field: Any) -> Any:
    """A list of tensors, one for each position in the samples' lists, as one with a row a sample.

    That is how torch collates Python lists. Anything else is returned as it is.
    """
    torch = sys.modules.get("torch")
    if torch is None or not (isinstance(field, list | tuple) and field):
        return field
    parts: list[Any] = []
    for each in field:
        parts.append(part := samples_first(each))
        if not (isinstance(part, torch.Tensor) and part.ndim and part.shape == parts[0].shape):
            return field
    return torch.stack(parts, 1)


def is_indexed(dataset: object) -> bool:
    """Whether it has a length and numbered items, but no iterator, as torch's data sets do."""
    has_both = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    return has_both and not isinstance(dataset, Iterable)


def is_frame(source: object) -> bool:
    """Whether it is a pandas or Polars DataFrame, or an Arrow table or record batch."""
    return any(isinstance(source, getattr(sys.modules.get(at), name, ())) for at, name in _FRAMES)


def by_index(dataset: Any) -> Iterator[Any]:
    """Its items. Python's own way would wait for an IndexError, which many never raise."""
    return (dataset[at] for at in range(len(dataset)))


def generators_of(loader: object) -> list[Any]:
    """The torch generators that a loader and its samplers were given."""
    found = (getattr(part, "generator", None) for part in _parts(loader))
    kind = getattr(sys.modules.get("torch"), "Generator", ())
    return [each for each in found if isinstance(each, kind)]


def state_methods(holder: object) -> tuple[Any, Any] | None:
    """The methods that get and set the place of a loader or its iterator, if those are exact."""
    for names in () if isinstance(holder, type) else _STATE_METHODS:
        if all(has_method(holder, name) for name in names) and not _drops_samples(holder):
            return getattr(holder, names[0]), getattr(holder, names[1])
    return None


def forget_start(loader: Any) -> None:
    """A Hugging Face stream would begin every later reading of an epoch at a loaded state."""
    if hasattr(loader, "_starting_state_dict"):
        loader.load_state_dict(None)


def is_torch_loader(loader: object) -> bool:
    """Whether it is a torch DataLoader, whose draws depend on the batches asked of it alone."""
    return hasattr(loader, "batch_sampler")


def has_workers_waiting(loader: object) -> bool:
    """Whether it is a torch DataLoader whose persistent workers have been started."""
    return is_torch_loader(loader) and getattr(loader, "_iterator", None) is not None


def _by_sample(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return {name: samples_first(field) for name, field in batch.items()}
    if isinstance(batch, list | tuple):
        # A list could be taken for the value of a model's only field.
        return getattr(batch, "_make", tuple)(map(samples_first, batch))
    return batch


def _parts(loader: object) -> list[Any]:
    batches = getattr(loader, "batch_sampler", None)
    inner = (getattr(each, "sampler", None) for each in (loader, batches))
    parts = [loader, getattr(loader, "dataset", None), batches, *inner]
    return list({id(each): each for each in parts if each is not None}.values())


def _drops_samples(loader: object) -> bool:
    """The state of a Hugging Face stream leaves out what its shuffle buffers hold."""
    pending = [getattr(part, "_ex_iterable", None) for part in _parts(loader)]
    while pending:
        if (stage := pending.pop()) is not None:
            if "BufferShuffled" in type(stage).__name__:
                return True
            pending += [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())]
    return False
