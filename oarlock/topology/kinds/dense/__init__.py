"""Layers on flat rows."""
