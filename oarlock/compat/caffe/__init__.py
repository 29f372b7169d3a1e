"""Caffe's nets and solvers, under pycaffe's names: `from oarlock.compat import caffe`."""

from oarlock.compat.caffe import coord_map, draw, io, proto
from oarlock.compat.caffe.classifier import Classifier
from oarlock.compat.caffe.data.databases import write_lmdb
from oarlock.compat.caffe.detector import Detector
from oarlock.compat.caffe.host.layer import Layer
from oarlock.compat.caffe.machine import layer_type_list
from oarlock.compat.caffe.net import Net
from oarlock.compat.caffe.net_spec import NetSpec, layers, params, to_proto
from oarlock.compat.caffe.process import (
    Timer,
    has_nccl,
    init_log,
    log,
    set_device,
    set_mode_cpu,
    set_mode_gpu,
    set_multiprocess,
    set_random_seed,
    set_solver_count,
    set_solver_rank,
    solver_count,
    solver_rank,
)
from oarlock.compat.caffe.solver import Solver
from oarlock.compat.caffe.solver_types import (
    AdaDeltaSolver,
    AdaGradSolver,
    AdamSolver,
    NesterovSolver,
    RMSPropSolver,
    SGDSolver,
    get_solver,
)
from oarlock.proto import caffe_pb2
from oarlock.proto.caffe_pb2 import TEST, TRAIN

__version__ = "1.0.0"
"""The version of Caffe whose interface this is."""

__all__ = [
    "TEST",
    "TRAIN",
    "AdaDeltaSolver",
    "AdaGradSolver",
    "AdamSolver",
    "Classifier",
    "Detector",
    "Layer",
    "NesterovSolver",
    "Net",
    "NetSpec",
    "RMSPropSolver",
    "SGDSolver",
    "Solver",
    "Timer",
    "caffe_pb2",
    "coord_map",
    "draw",
    "get_solver",
    "has_nccl",
    "init_log",
    "io",
    "layer_type_list",
    "layers",
    "log",
    "params",
    "proto",
    "set_device",
    "set_mode_cpu",
    "set_mode_gpu",
    "set_multiprocess",
    "set_random_seed",
    "set_solver_count",
    "set_solver_rank",
    "solver_count",
    "solver_rank",
    "to_proto",
    "write_lmdb",
]
