"""Sources of samples, and decorators that wrap one reader in another. Nothing here imports JAX.

A reader is a callable with no arguments that returns a fresh iterator. Wherever one is wanted, a
list of samples will do as well.
"""

from oarlock.base.passes import current_pass
from oarlock.readers import datasets
from oarlock.readers.protocol import Batch, Reader
from oarlock.readers.sources.arrays import np_array
from oarlock.readers.sources.idx_format import idx
from oarlock.readers.sources.image_files import image_folder, images
from oarlock.readers.sources.lines import text_file
from oarlock.readers.sources.tables import csv, jsonl, parquet, table
from oarlock.readers.transforms.bucketing import bucket
from oarlock.readers.transforms.combining import ComposeNotAligned, chain, compose
from oarlock.readers.transforms.holding import batch, cache, shuffle
from oarlock.readers.transforms.mapping import map_readers, xmap_readers
from oarlock.readers.transforms.selecting import filter, firstn
from oarlock.readers.transforms.sharding import shard
from oarlock.readers.workers.prefetch import WorkerError, buffered

__all__ = [
    "Batch",
    "ComposeNotAligned",
    "Reader",
    "WorkerError",
    "batch",
    "bucket",
    "buffered",
    "cache",
    "chain",
    "compose",
    "csv",
    "current_pass",
    "datasets",
    "filter",
    "firstn",
    "idx",
    "image_folder",
    "images",
    "jsonl",
    "map_readers",
    "np_array",
    "parquet",
    "shard",
    "shuffle",
    "table",
    "text_file",
    "xmap_readers",
]
