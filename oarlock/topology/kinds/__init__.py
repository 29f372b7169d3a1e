"""Layer kinds, one family a file, each with its builder functions."""

__all__: list[str] = []
