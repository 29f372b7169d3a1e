"""Paddle's update rules, written once for the host and for the compiled step."""

__all__: list[str] = []
