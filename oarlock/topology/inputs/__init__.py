"""Checking the fields of samples, and gathering them into batches of arrays."""
