"""Layers on arrays of any number of axes."""
