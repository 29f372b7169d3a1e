"""Layers while a model is being built, and turning them into a ModelConfig."""
