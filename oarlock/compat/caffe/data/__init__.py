"""Caffe's data layers, as readers of whole batches."""

from collections.abc import Callable, Mapping

import numpy as np

from oarlock.compat.caffe.data.databases import DatabaseSource
from oarlock.compat.caffe.data.hdf5 import HDF5Source
from oarlock.compat.caffe.data.image_lists import ImageSource
from oarlock.compat.caffe.data.sources import (
    DummySource,
    InputSource,
    MemorySource,
    Source,
    StandIn,
)
from oarlock.compat.caffe.data.windows import WindowSource
from oarlock.compat.caffe.translators.site import Site
from oarlock.proto.shapes import Shape

DATA_TYPES: dict[str, Callable[[Site, np.random.Generator], Source]] = {
    "Input": InputSource,
    "DummyData": DummySource,
    "MemoryData": MemorySource,
    "Data": DatabaseSource,
    "ImageData": ImageSource,
    "HDF5Data": HDF5Source,
    "WindowData": WindowSource,
}


def source_of(site: Site, random: np.random.Generator, shapes: Mapping[str, Shape]) -> Source:
    """The reader of a data layer. If `shapes` names one of its tops, they all become inputs."""
    if shapes.keys() & site.message.top:
        return StandIn(site, random, shapes)
    return DATA_TYPES[site.message.type](site, random)
