"""Train one model on the digits from a loader of torch, of Grain and of Hugging Face in turn.

Install `torch`, `grain` and `datasets` first. oarlock itself needs none of them.
"""

import datasets
import grain
import torch

from oarlock import parameters, readers
from oarlock.topology import data_type, layer, parse_network
from oarlock.trainer import SGDTrainer, optimizer

pixel = layer.data("pixel", data_type.dense_vector(64))
label = layer.data("label", data_type.integer_value(10))
topology = parse_network(layer.classification_cost(layer.fc(pixel, 10), label))

samples = list(readers.datasets.digits("train")())
source = grain.MapDataset.source(samples)
table = datasets.Dataset.from_list(samples).with_format("numpy")
order = torch.Generator().manual_seed(0)

loaders = {
    "torch": torch.utils.data.DataLoader(samples, batch_size=32, shuffle=True, generator=order),
    # Seeding with the pass gives each one a new order, which a resumed run finds again.
    "Grain": lambda: source.shuffle(readers.current_pass()),
    "Hugging Face": lambda: table.shuffle(seed=readers.current_pass()),
}

trainer = SGDTrainer(optimizer.Adam(0.05))
for library, loader in loaders.items():
    pool = parameters.create(topology)
    trainer.train(loader, topology, pool, num_passes=3, batch_size=32)
    result = trainer.test(readers.datasets.digits("test"), topology, pool)
    print(f"{library}: test accuracy {1 - result.metrics['classification_error']:.1%}")
