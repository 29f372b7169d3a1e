"""Recurrent groups: layers that run once for each step of a sequence, or that generate one."""

__all__: list[str] = []
