"""Decorators that wrap one reader in another."""
