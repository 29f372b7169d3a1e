"""Kernels that are tuned for the CPU. Those for images take [channels, height, width, samples].

With the samples last, every loop is over whole vectors, however few the channels are. Then im2col
is a gather of rows, and all the arithmetic of a convolution is one matrix product.
"""
