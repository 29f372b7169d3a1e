"""Lightning in its barebones mode, on the PyTorch model. Setting up a fit is off the clock."""

import logging
import statistics
import warnings

import lightning
from torch.nn.functional import cross_entropy

from benchmarks.with_torch import parts
from benchmarks.workloads import repeated

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", module="lightning")


class Fitted(lightning.LightningModule):
    def __init__(self, model, optimizer, clock):
        super().__init__()
        self.model, self.optimizer, self.clock, self.costs = model, optimizer, clock, []

    def configure_optimizers(self):
        return self.optimizer

    def on_train_epoch_start(self):
        self.clock.start()

    def on_train_epoch_end(self):
        self.clock.stop()

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return batch

    def training_step(self, batch):
        cost = cross_entropy(self.model(*batch[0]), batch[1])
        self.costs.append(cost.item())
        return cost


def prepare(workload, data):
    model, optimizer, ready = parts(workload, data)

    def train(batches, clock):
        fitted = Fitted(model, optimizer, clock)
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, barebones=True)
        trainer.fit(fitted, repeated(ready, batches))
        return statistics.fmean(fitted.costs)

    return train
