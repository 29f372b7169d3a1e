"""Running an exported file in ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime

from oarlock import infer

JUNK = {"f": np.nan, "i": -(2**20), "u": 255, "b": True}
DTYPES = {"float": "float32", "double": "float64"}


def session_of(path):
    """The file must also pass ONNX's own checker, with its strict inference of shapes."""
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def padded(samples, depth, row, dtype, spare):
    """Lists of arrays, `depth` deep, as an array with junk for padding, and its mask."""
    parts, shape = samples, [len(samples)]
    for _ in range(depth):
        shape.append(max(map(len, parts), default=0) + spare)
        parts = [each for part in parts for each in part]
    values, mask = np.full((*shape, *row), JUNK[dtype.kind], dtype), np.zeros(shape, bool)

    def fill(part, *place):
        if len(place) == len(shape):
            values[place], mask[place] = np.reshape(part, row), True
        else:
            for at, each in enumerate(part):
                fill(each, *place, at)

    fill(samples)
    return values, mask


def unpadded(values, mask):
    if mask.ndim == 1:
        assert not values[~mask].any()
        return values[mask]
    return [unpadded(*pair) for pair in zip(values, mask, strict=True)]


def run_file(path, fields, spare=0):
    """The outputs by name, from those of `fields` that the file asks for.

    Sequences go in and come out as lists of arrays. Inputs get `spare` more steps of padding.
    """
    session = path if isinstance(path, onnxruntime.InferenceSession) else session_of(path)
    inputs, fed = {each.name: each for each in session.get_inputs()}, {}
    for name in inputs.keys() & fields.keys():
        shape, type = inputs[name].shape, inputs[name].type[len("tensor(") : -1]
        dtype = np.dtype(DTYPES.get(type, type))
        if mask := inputs.get(f"{name}_mask"):
            rank = len(mask.shape)
            fed[name], fed[mask.name] = padded(fields[name], rank - 1, shape[rank:], dtype, spare)
        else:
            fed[name] = np.reshape(fields[name], (-1, *shape[1:])).astype(dtype)
    names = [each.name for each in session.get_outputs()]
    found = dict(zip(names, session.run(names, fed), strict=True))
    for name in names:
        if (mask := found.pop(f"{name}_mask", None)) is not None:
            found[name] = unpadded(found[name], mask)
            if mask.ndim == 3:
                found[name] = [[part for part in each if len(part)] for each in found[name]]
    return found


def assert_as_infer(path, model, pool, sample):
    """On batches of several sizes. `sample(random, length)` gives a dict of fields."""
    session, random = session_of(path), np.random.default_rng(1)
    for lengths, spare in (([1], 0), ([5], 3), ([3, 34, 1, 16, 9], 1)):
        samples = [sample(random, each) for each in lengths]
        found = run_file(session, {k: [each[k] for each in samples] for k in samples[0]}, spare)
        wanted = infer(model, pool, samples, list(found), batch_size=len(samples))
        for name in found:
            for own, each in zip(found[name], wanted[name], strict=True):
                np.testing.assert_allclose(own, each, 1e-4, 1e-5, False, name)
