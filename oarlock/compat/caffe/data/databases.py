"""The Data layer, and writing the LMDB that it reads."""

import math
import shutil
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import ArrayLike

from oarlock.base.checks import describe, whole_number
from oarlock.base.errors import (
    ArgumentError,
    DataError,
    FileAccessError,
    FileFormatError,
    MissingExtraError,
)
from oarlock.base.files import PathLike, as_path, file_errors
from oarlock.compat.caffe.data.pictures import decode
from oarlock.compat.caffe.data.transforms import Record, RecordSource
from oarlock.proto.arrays import extend_field, read_field
from oarlock.proto.caffe_pb2 import DataParameter, Datum
from oarlock.proto.shapes import Shape

# A process may have each database open only once, so it is open for one batch at a time.
_opening = threading.Lock()
_RECORDS_A_COMMIT = 1000


def _lmdb() -> Any:
    try:
        import lmdb
    except ImportError as error:
        raise MissingExtraError.of("An LMDB database", "lmdb", "caffe") from error
    return lmdb


class DatabaseSource(RecordSource):
    """The records of an LMDB in key order, round and round."""

    def open(self) -> dict[str, Shape]:
        self.open_transform()
        given = self.site.message.data_param
        self._path = self.existing("source", given.source)
        if given.backend != DataParameter.LMDB:
            raise self.site.error(
                "has the backend LEVELDB, which is the default and which oarlock does not read. "
                "Convert the data to LMDB if it is not, and write backend: LMDB."
            )
        self._key = b""
        first = self.records(1)[0]
        self._key = b""
        return self.start(given.batch_size, first)

    def records(self, count: int) -> list[Record]:
        items = []
        with self._cursor() as cursor:
            if not ((self._key and cursor.set_range(self._key)) or cursor.first()):
                raise self.data_error(f"reads {self._path}, which has no records.")
            for _ in range(count):
                items.append(cursor.item())
                if not cursor.next():
                    cursor.first()
            following = cursor.key()
        records = [self._record(*item) for item in items]
        self._key = following
        return records

    @contextmanager
    def _cursor(self) -> Iterator[Any]:
        lmdb, path = _lmdb(), self._path
        try:
            with _opening, lmdb.open(str(path), readonly=True, lock=False) as database:
                # Touching a page beyond the end of the file would kill the process.
                needed = (database.info()["last_pgno"] + 1) * database.stat()["psize"]
                if (path / "data.mdb").stat().st_size < needed:
                    raise FileFormatError(f"The LMDB {path} is cut short. Copy or write it again.")
                with database.begin() as transaction:
                    yield transaction.cursor()
        except lmdb.Error as error:
            raise FileFormatError(
                f"Cannot read {path} as an LMDB ({error}). It must be a folder with a data.mdb, "
                "which this program does not hold open."
            ) from None

    def _record(self, key: bytes, value: bytes) -> Record:
        try:
            datum = Datum.FromString(value)
        except DecodeError:
            raise FileFormatError(f"Record {key!r} of {self._path} is not a Datum.") from None
        if datum.encoded:
            given = self.transform
            color = given.force_color if given.force_color or given.force_gray else None
            pixels = decode(datum.data, f"Record {key!r} of {self._path}", color)
            return Record(pixels, datum.label, key)
        data, shape = datum.data, (datum.channels, datum.height, datum.width)
        values = np.frombuffer(data, np.uint8) if data else read_field(datum, "float_data")
        if min(shape) < 1 or len(values) != math.prod(shape):
            raise FileFormatError(
                f"Record {key!r} of {self._path} has {len(values)} values for the shape {shape}."
            )
        return Record(values.reshape(shape), datum.label, key)


def write_lmdb(path: PathLike, samples: Iterable[tuple[ArrayLike, int]]) -> int:
    """Write (image, label) pairs as a new database for a Data layer, and return their number.

    An image is [channels, height, width] or [height, width]. uint8 is stored as bytes, and any
    other type as float32. The folder appears only once it is whole.
    """
    lmdb, target = _lmdb(), as_path(path)
    if target.exists():
        raise ArgumentError(f"{target} exists already. Remove it, or choose another path.")
    records = ((b"%010d" % at, _datum(at, sample)) for at, sample in enumerate(samples))
    with file_errors("write", target):
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=".", dir=target.parent))
    try:
        with lmdb.open(str(scratch / "new"), lock=False) as database:
            room = 1 << 20
            while chunk := list(islice(records, _RECORDS_A_COMMIT)):
                room += sum(3 * len(value) + 128 for _, value in chunk) + (1 << 16)
                database.set_mapsize(room)
                with database.begin(write=True) as transaction:
                    transaction.cursor().putmulti(chunk, append=True)
            count: int = database.stat()["entries"]
        with file_errors("write", target):
            (scratch / "new").rename(target)
    except lmdb.Error as error:
        raise FileAccessError(f"Cannot write {target}: {error}.") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return count


def _datum(at: int, sample: Any) -> bytes:
    is_pair = isinstance(sample, tuple | list) and len(sample) == 2
    image = np.asarray(sample[0] if is_pair else None)
    if image.ndim not in (2, 3) or image.dtype.kind not in "biuf" or not image.size:
        raise DataError(
            f"Sample {at} must be a pair of an image with two or three axes and a label, got "
            f"{describe(sample[0] if is_pair else sample)}."
        )
    channels, height, width = (1, *image.shape)[-3:]
    label = whole_number(f"The label of sample {at}", sample[1], -(2**31), 2**31 - 1)
    datum = Datum(channels=channels, height=height, width=width, label=label)
    if image.dtype == np.uint8:
        datum.data = image.tobytes()
    else:
        extend_field(datum, "float_data", image.astype(np.float32))
    return datum.SerializeToString()
