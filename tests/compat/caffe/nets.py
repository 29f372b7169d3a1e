"""Short ways to write a net or a solver, and the tolerance of Caffe's own results."""

import numpy as np
from google.protobuf import text_format

from oarlock.compat import caffe
from oarlock.compat.caffe import caffe_pb2


def assert_close(found, expected, what=""):
    expected = np.asarray(expected)
    assert np.shape(found) == expected.shape, what
    atol = 1e-5 * max(1, np.abs(expected).max())
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=atol, equal_nan=False, err_msg=what)


def layer(type, bottoms, tops, settings="", name=None):
    """`bottoms` and `tops` have spaces between names. The layer is named after its first top."""
    blobs = [f'bottom: "{each}"' for each in bottoms.split()]
    blobs += [f'top: "{each}"' for each in tops.split()]
    name = name or (tops.split() or [type])[0]
    return f'layer {{ name: "{name}" type: "{type}" {" ".join(blobs)} {settings} }}\n'


def inputs(**shapes):
    return "".join(
        layer("Input", "", name, f"input_param {{ shape {{ dim: {list(shape)} }} }}")
        for name, shape in shapes.items()
    )


def dense(bottom, top, size, settings="", name=None):
    fillers = 'weight_filler { type: "xavier" } bias_filler { type: "gaussian" }'
    own = f"inner_product_param {{ num_output: {size} {fillers} }}"
    return layer("InnerProduct", bottom, top, f"{own} {settings}", name)


def net_of(*parts, phase=caffe.TEST, **options):
    message = text_format.Parse("".join(parts), caffe_pb2.NetParameter())
    return caffe.Net(message, phase, **{"seed": 0, **options})


def solver_message(net, settings=""):
    message = text_format.Parse(
        f'net_param {{ {net} }} base_lr: 0.1 lr_policy: "fixed" random_seed: 1',
        caffe_pb2.SolverParameter(),
    )
    return text_format.Merge(settings, message)


def drawn(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def weights_of(net):
    return {
        f"{name}/{at}": blob.data.copy()
        for name, blobs in net.params.items()
        for at, blob in enumerate(blobs)
    }
