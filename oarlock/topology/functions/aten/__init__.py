"""PyTorch's ATen operators in JAX, a family a file. Importing the package fills `registry`."""
