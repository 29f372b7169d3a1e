"""Classify images: oarlock run classify.py deploy.prototxt net.caffemodel cat.jpg ..."""

import argparse
from pathlib import Path

import caffe
from caffe.proto import caffe_pb2

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("weights")
parser.add_argument("images", nargs="+")
parser.add_argument("--mean", type=Path, help="a mean.binaryproto")
parser.add_argument("--oversample", action="store_true", help="average over ten crops")
options = parser.parse_args()

mean = None
if options.mean:
    blob = caffe_pb2.BlobProto.FromString(options.mean.read_bytes())
    mean = caffe.io.blobproto_to_array(blob)[0].mean(axis=(1, 2))

caffe.set_mode_cpu()
net = caffe.Classifier(
    options.model, options.weights, mean=mean, raw_scale=255, channel_swap=(2, 1, 0)
)
images = [caffe.io.load_image(name) for name in options.images]
for name, scores in zip(options.images, net.predict(images, options.oversample), strict=True):
    print(name, scores.argmax(), f"{scores.max():.6f}")
