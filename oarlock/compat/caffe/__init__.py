"""Caffe's nets and solvers, under pycaffe's names: `from oarlock.compat import caffe`."""

from oarlock.compat.caffe.data.databases import write_lmdb
from oarlock.compat.caffe.net import Net
from oarlock.compat.caffe.process import set_device, set_mode_cpu, set_mode_gpu, set_random_seed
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

__all__ = [
    "TEST",
    "TRAIN",
    "AdaDeltaSolver",
    "AdaGradSolver",
    "AdamSolver",
    "NesterovSolver",
    "Net",
    "RMSPropSolver",
    "SGDSolver",
    "Solver",
    "caffe_pb2",
    "get_solver",
    "set_device",
    "set_mode_cpu",
    "set_mode_gpu",
    "set_random_seed",
    "write_lmdb",
]
