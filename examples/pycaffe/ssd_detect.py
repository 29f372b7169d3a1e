"""Find objects with MobileNet-SSD, or another SSD whose inputs run from -1 to 1.

oarlock run ssd_detect.py deploy.prototxt net.caffemodel labelmap.prototxt street.jpg
"""

import sys
from pathlib import Path

import caffe
import numpy as np
from caffe.proto import caffe_pb2
from google.protobuf import text_format

model, weights, label_map, source = sys.argv[1:]
labels = text_format.Parse(Path(label_map).read_text(), caffe_pb2.LabelMap())
names = {item.label: item.display_name for item in labels.item}

net = caffe.Net(model, weights, caffe.TEST)
transformer = caffe.io.Transformer({"data": net.blobs["data"].data.shape})
transformer.set_transpose("data", (2, 0, 1))
transformer.set_channel_swap("data", (2, 1, 0))
transformer.set_raw_scale("data", 255)
transformer.set_mean("data", np.full(3, 127.5))
transformer.set_input_scale("data", 1 / 127.5)

image = caffe.io.load_image(source)
height, width = image.shape[:2]
net.blobs["data"].data[...] = transformer.preprocess("data", image)
for _, label, score, *box in net.forward()["detection_out"][0, 0]:
    if label >= 0:
        edges = np.multiply(box, [width, height, width, height])
        print(names[int(label)], f"{score:.5f}", *(f"{edge:.3f}" for edge in edges))
