"""Running steps: on which devices, how far ahead, and what stops them."""
