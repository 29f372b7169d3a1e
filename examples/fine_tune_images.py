"""Train a new head for a pretrained ResNet on a folder of images, with the backbone frozen.

The folder holds `train` and `test`, each with a sub-folder of images for each class.
"""

import argparse
from pathlib import Path

import numpy as np
import optax
import torch

from oarlock import parameters, readers, topology
from oarlock.topology import data_type
from oarlock.trainer import SGDTrainer

# ImageNet's, with which the backbone was trained.
MEAN = np.float32([0.485, 0.456, 0.406]).reshape(3, 1, 1)
STD = np.float32([0.229, 0.224, 0.225]).reshape(3, 1, 1)


def loss(net, batch):
    logits, label = net((batch["pixel"] - MEAN) / STD), batch["label"]
    costs = optax.softmax_cross_entropy_with_integer_labels(logits, label)
    return costs, {"accuracy": logits.argmax(axis=1) == label}


def fine_tune(make_net, folder, size, passes):
    """`make_net(num_classes)` gives a module whose head is `fc`. Returns the trained one."""
    train = readers.image_folder(folder / "train", size=size, shuffle=True)
    test = readers.image_folder(folder / "test", size=size, classes=train.classes)
    torch.manual_seed(0)  # PyTorch draws the new head.
    net = make_net(len(train.classes))

    inputs = {
        "pixel": data_type.array((3, size, size)),
        "label": data_type.integer_value(len(train.classes)),
    }
    model = topology.from_torch(loss, net, inputs)
    pool = parameters.create(model)
    backbone = [name for name in pool if not name.startswith("fc.")]
    trainer = SGDTrainer(optax.adam(5e-3), freeze=backbone)
    trainer.train(train, model, pool, passes, batch_size=25)
    result = trainer.test(test, model, pool, batch_size=25)
    print(f"test accuracy: {result.metrics['accuracy']:.2%} of {result.num_samples} images")

    tuned, before = model.trained(pool), net.state_dict()
    moved = [name for name, now in tuned.state_dict().items() if not now.equal(before[name])]
    print(f"of {len(before)} weights and statistics, these moved: {', '.join(moved)}")
    return tuned


def main():
    import timm

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a folder with train and test")
    parser.add_argument("--size", type=int, default=96, help="the images' height and width")
    parser.add_argument("--passes", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("build/images"))
    options = parser.parse_args()

    def resnet(classes):
        return timm.create_model("hf-hub:timm/resnet18.a1_in1k", True, num_classes=classes)

    tuned = fine_tune(resnet, options.images, options.size, options.passes)
    timm.models.save_for_hf(tuned, options.out, safe_serialization=True)


if __name__ == "__main__":
    main()
