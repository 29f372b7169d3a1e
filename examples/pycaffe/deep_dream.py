"""DeepDream: change an image so that it excites one layer more, from coarse to fine.

oarlock run deep_dream.py deploy.prototxt net.caffemodel LAYER sky.jpg dream.png
"""

import sys
import tempfile
from pathlib import Path

import caffe
import numpy as np
from PIL import Image

model, weights, layer, source, target = sys.argv[1:]
with tempfile.TemporaryDirectory() as folder:
    # Without this line, an input gets no gradient.
    forced = Path(folder, "net.prototxt")
    forced.write_text(Path(model).read_text() + "\nforce_backward: true\n")
    net = caffe.Classifier(str(forced), weights, raw_scale=255, channel_swap=(2, 1, 0))
name = net.inputs[0]
pixels, excited = net.blobs[name], net.blobs[net.top_names[layer][0]]

image = caffe.io.load_image(source)
height, width = image.shape[:2]
for shrink in (1.4, 1):
    size = round(height / shrink), round(width / shrink)
    pixels.reshape(1, 3, *size)
    net.transformer.inputs[name] = pixels.shape
    pixels.data[0] = net.transformer.preprocess(name, image)
    for _ in range(10):
        net.forward(end=layer)
        print(size, f"{np.square(excited.data).sum() / 2:.6g}")
        excited.diff[...] = excited.data
        net.backward(start=layer)
        pixels.data[...] += 1.5 * pixels.diff / np.abs(pixels.diff).mean()
        np.clip(pixels.data, 0, 255, out=pixels.data)
    image = net.transformer.deprocess(name, pixels.data)

Image.fromarray(np.uint8(255 * image + 0.5)).save(target)
