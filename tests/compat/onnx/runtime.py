"""Running an exported file in ONNX Runtime."""

import onnx
import onnxruntime


def session_of(path):
    """The file must also pass ONNX's own checker, with its strict inference of shapes."""
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def run_file(path, fields):
    """The outputs by name, from those of `fields` that the file asks for."""
    session = session_of(path)
    fed = {
        each.name: fields[each.name]
        .reshape(-1, *each.shape[1:])
        .astype("int64" if "int64" in each.type else "float32")
        for each in session.get_inputs()
    }
    names = [each.name for each in session.get_outputs()]
    return dict(zip(names, session.run(names, fed), strict=True))
