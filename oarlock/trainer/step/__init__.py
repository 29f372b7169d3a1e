"""The training step, as pure JAX functions of a TrainState. Nothing here knows the pool."""
