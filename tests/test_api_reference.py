"""Every public name is in the API reference, and says what it is."""

import inspect
import re
import runpy
from pathlib import Path

API = runpy.run_path(str(Path(__file__).parents[1] / "docs" / "hooks" / "api.py"))
MODULES = API["public_modules"]()
NAMES = [(module, name) for module in MODULES for name in API["names_of"](module)]


def test_the_reference_reaches_the_modules_of_each_interface():
    wanted = ["trainer.optimizer", "compat.caffe.io", "compat.paddle.v2", "compat.paddle.v2.layer"]
    assert {f"oarlock.{name}" for name in wanted} <= {module.__name__ for module in MODULES}


def test_every_public_name_has_an_entry():
    """`make docs` fails in its turn for an entry that mkdocstrings cannot fill."""
    for module in MODULES:
        entries = re.findall(r"(?:^::: |\{ #)([\w.]+)", API["page_of"](module, bool), re.MULTILINE)
        names = getattr(module, "__all__", API["names_of"](module))
        assert names and set(entries[1:]) == {f"{module.__name__}.{name}" for name in names}


def test_every_public_module_class_and_function_has_a_docstring():
    """Except the helpers of Paddle's configs, which have Paddle's names and arguments."""

    def lacks_one(value):
        # Python makes one up for a dataclass or a named tuple, from its fields.
        return not value.__doc__ or value.__doc__.startswith(f"{value.__name__}(")

    values = {f"{module.__name__}.{name}": getattr(module, name) for module, name in NAMES}
    missing = [
        path
        for path, value in values.items()
        if (inspect.isclass(value) or inspect.isfunction(value) or inspect.ismodule(value))
        and not hasattr(value, "DESCRIPTOR")
        and "trainer_config_helpers" not in getattr(value, "__module__", "")
        and lacks_one(value)
    ]
    assert missing == []


def test_the_members_that_are_left_out_exist():
    values = {name: getattr(module, name) for module, name in NAMES}
    for name, members in API["INTERNAL"].items():
        assert set(members.split()) <= set(dir(values[name]))
