"""The modules of `paddle.trainer`."""
