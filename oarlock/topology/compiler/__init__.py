"""The one compiler: from a ModelConfig to pure JAX functions."""
