"""Importing Transformers takes seconds, so the quick tests do not even collect this folder."""

from importlib.util import find_spec


def pytest_ignore_collect(config):
    is_absent = not all(map(find_spec, ["torch", "transformers", "peft"]))
    return is_absent or config.getoption("markexpr") == "not slow" or None
