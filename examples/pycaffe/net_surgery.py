"""Make a classifier fully convolutional, so that it scores each window of a larger image.

oarlock run net_surgery.py deploy.prototxt net.caffemodel dense.prototxt dense.caffemodel
"""

import sys
from pathlib import Path

import caffe
from caffe.proto import caffe_pb2
from google.protobuf import text_format

model, weights, dense_model, dense_weights = sys.argv[1:]
net = caffe.Net(model, weights, caffe.TEST)

spec = text_format.Parse(Path(model).read_text(), caffe_pb2.NetParameter())
products = [layer for layer in spec.layer if layer.type == "InnerProduct"]
renamed = {layer.name: f"{layer.name}-conv" for layer in products}
for layer in products:
    bottom, window = net.blobs[layer.bottom[0]], layer.convolution_param
    window.kernel_h, window.kernel_w = bottom.height, bottom.width
    window.num_output = layer.inner_product_param.num_output
    window.bias_term = layer.inner_product_param.bias_term
    layer.ClearField("inner_product_param")
    layer.name, layer.type = renamed[layer.name], "Convolution"
Path(dense_model).write_text(str(spec))

dense = caffe.Net(dense_model, weights, caffe.TEST)
for old, new in renamed.items():
    for source, target in zip(net.params[old], dense.params[new], strict=True):
        target.data.flat = source.data.flat
dense.save(dense_weights)
