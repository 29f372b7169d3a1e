"""Readers of arrays and files."""
