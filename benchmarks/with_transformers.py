"""Transformers' Trainer on ready batches, with no clipping, schedule, logging or saving."""

import tempfile

import torch
import transformers

from benchmarks import encoder
from benchmarks.workloads import repeated

# As in the plain loop.
torch.set_flush_denormal(True)


class Timing(transformers.TrainerCallback):
    def __init__(self, clock):
        self._clock = clock

    def on_train_begin(self, *_, **__):
        self._clock.start()

    def on_train_end(self, *_, **__):
        self._clock.stop()


def prepare(workload, data):
    net, ready = encoder.module(workload), encoder.ready_batches(workload, data)
    optimizer = encoder.adam(net)

    def train(batches, clock):
        with tempfile.TemporaryDirectory() as folder:
            settings = transformers.TrainingArguments(
                folder,
                num_train_epochs=1,
                per_device_train_batch_size=1,
                train_sampling_strategy="sequential",
                lr_scheduler_type="constant",
                max_grad_norm=0,
                logging_strategy="no",
                save_strategy="no",
                disable_tqdm=True,
                use_cpu=True,
            )
            trainer = transformers.Trainer(
                net,
                settings,
                data_collator=lambda one: one[0],
                train_dataset=list(repeated(ready, batches)),
                callbacks=[Timing(clock)],
                optimizers=(optimizer, None),
            )
            trainer.remove_callback(transformers.PrinterCallback)
            return trainer.train().training_loss

    return train
