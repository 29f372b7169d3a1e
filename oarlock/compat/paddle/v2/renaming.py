"""The config helpers, under the shorter names that v2 gives them."""

from typing import Any

from oarlock.compat.paddle.trainer_config_helpers import HELPERS


def ending_in(suffix: str) -> dict[str, Any]:
    """The helpers whose names have this ending, without it."""
    return {name.removesuffix(suffix): it for name, it in HELPERS.items() if name.endswith(suffix)}
