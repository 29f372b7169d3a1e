"""What every other part may use: errors, argument checks, files, text and the current pass."""

__all__: list[str] = []
