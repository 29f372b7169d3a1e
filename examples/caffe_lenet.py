"""Write Fashion-MNIST to LMDB, and train Caffe's own LeNet solver on it, unedited.

The solver's paths start from the working directory, so the run's folder gets the layout of a Caffe
checkout: the two .prototxt files, the databases and the snapshots go into its examples/mnist.
"""

import argparse
import os
import shutil
from pathlib import Path

import numpy as np

from oarlock import readers
from oarlock.compat import caffe

MNIST = Path("examples/mnist")


def images(split, folder):
    for sample in readers.datasets.fashion_mnist(split, folder)():
        yield np.rint(255 * sample["pixel"]).astype(np.uint8).reshape(28, 28), sample["label"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "caffe", type=Path, help="a checkout of BVLC Caffe, which need not be built"
    )
    parser.add_argument("--folder", type=Path, default=Path("lenet-run"), help="where to work")
    parser.add_argument("--data", help="a folder with the four IDX files (default: find or fetch)")
    parser.add_argument("--iterations", type=int, help="stop early (the solver does 10,000)")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    work = options.folder / MNIST
    for name in ("lenet_solver.prototxt", "lenet_train_test.prototxt"):
        if not (options.caffe / MNIST / name).is_file():
            parser.error(f"{options.caffe} has no {MNIST / name}")
        if not (work / name).exists():
            work.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(options.caffe / MNIST / name, work / name)
    for split in ("train", "test"):
        if not (database := work / f"mnist_{split}_lmdb").exists():
            count = caffe.write_lmdb(database, images(split, options.data))
            print(f"wrote {count} images to {database}")

    os.chdir(options.folder)
    caffe.set_random_seed(options.seed)
    solver = caffe.get_solver(MNIST / "lenet_solver.prototxt")
    if options.iterations is None:
        solver.solve()
    else:
        solver.step(options.iterations)
        solver.Test(0)
    _, accuracy = solver.scalar_writer["test/accuracy"][-1]
    print(f"test accuracy: {accuracy:.2%}")


if __name__ == "__main__":
    main()
