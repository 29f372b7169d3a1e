"""Image pooling. Pairs here are (height, width), and are turned round for the builder."""

import math
from dataclasses import dataclass
from itertools import product

import numpy as np

from oarlock.topology import layer
from tests.topology.catalogue.case import Case, as_paddle, conf_of, image


@dataclass(frozen=True)
class Pool:
    kind: str
    shape: tuple = (2, 5, 6)
    window: tuple = (2, 3)
    stride: tuple = (2, 2)
    padding: tuple = (0, 0)
    ceil: bool = True
    exclude: bool = True

    def spans(self, axis):
        """The real pixels of each window along one axis. None starts beyond the image."""
        length, window = self.shape[1 + axis], self.window[axis]
        stride, padding = self.stride[axis], self.padding[axis]
        count = (math.ceil if self.ceil else math.floor)((length + 2 * padding - window) / stride)
        starts = [at * stride - padding for at in range(count + 1)]
        return [range(max(s, 0), min(s + window, length)) for s in starts if s < length]

    def windows(self):
        """Each output position, with its pixels in row-major order."""
        for (i, rows), (j, columns) in product(enumerate(self.spans(0)), enumerate(self.spans(1))):
            yield i, j, list(product(rows, columns))

    def reference(self, v):
        x = v["x"].reshape(-1, *self.shape)
        y = np.zeros((*x.shape[:2], len(self.spans(0)), len(self.spans(1))))
        for i, j, pixels in self.windows():
            seen = [x[:, :, row, column] for row, column in pixels]
            divisor = len(pixels) if self.exclude else self.window[0] * self.window[1]
            y[:, :, i, j] = np.max(seen, axis=0) if self.kind == "max" else sum(seen) / divisor
        return y

    def tie_gradients(self, winners):
        def gradients(v, cotangent, training):
            x = v["x"].reshape(-1, *self.shape)
            gradient = np.zeros(x.shape)
            for (n, c), (i, j, pixels) in product(np.ndindex(x.shape[:2]), self.windows()):
                best = max(x[n, c][pixel] for pixel in pixels)
                for pixel in [each for each in pixels if x[n, c][each] == best][winners]:
                    gradient[n, c][pixel] += cotangent[n, c, i, j]
            return {"x": gradient.reshape(v["x"].shape)}

        return gradients

    def build(self):
        return layer.img_pool(
            image("x", *self.shape),
            self.window[::-1],
            self.stride[::-1],
            self.kind,
            "out",
            padding=self.padding[::-1],
            ceil_mode=self.ceil,
            exclude_mode=self.exclude,
        )

    def case(self, name, **more):
        return Case(name, self.build, self.reference, **more)


def paddle_type(pool_type):
    def edit(config):
        pool = conf_of(config).inputs[0].pool_conf
        pool.pool_type = pool_type
        pool.ClearField("exclude_mode")
        as_paddle(config)

    return edit


PADDED = {"window": (3, 3), "padding": (1, 1)}
TIED = Pool("max", **PADDED)
ZEROS_AND_ONES = {"x": lambda x: x > 0.5}

CASES = [
    Pool("max").case("max-pool-ceil"),
    Pool("max", ceil=False).case("max-pool-floor-cudnn", edit=paddle_type("cudnn-max-pool")),
    Pool("max", **PADDED).case(
        "max-pool-ignores-padding",
        values={"x": lambda x: -1 - abs(x)},
        edit=paddle_type("max-pool-with-mask"),
    ),
    Pool("max", (1, 5, 5), (2, 2), (2, 2), (1, 1)).case("max-pool-leaves-out-an-empty-window"),
    TIED.case("max-pool-first-tie", values=ZEROS_AND_ONES, gradients=TIED.tie_gradients(slice(1))),
    TIED.case(
        "max-pool-paddle-every-tie",
        values=ZEROS_AND_ONES,
        gradients=TIED.tie_gradients(slice(None)),
        edit=as_paddle,
    ),
    *(
        Pool("avg", **PADDED, ceil=ceil, exclude=exclude).case(
            f"avg-pool-{'ceil' if ceil else 'floor'}-{'pixels' if exclude else 'window'}"
        )
        for ceil, exclude in product((True, False), repeat=2)
    ),
    Pool("avg", **PADDED).case("avg-pool-no-mode-cudnn", edit=paddle_type("cudnn-avg-pool")),
    Case(
        "pool-stride-defaults-to-the-window",
        lambda: layer.img_pool(image("x", 2, 5, 6), 3, name="out", pool_size_y=2),
        Pool("max", stride=(2, 3)).reference,
    ),
]
