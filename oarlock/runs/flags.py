"""The flags of `oarlock train` that a run remembers, and those that describe a data file."""

import argparse
import csv
from collections.abc import Mapping, Sequence
from typing import Any

from oarlock.base.checks import number, one_of, whole_number
from oarlock.base.errors import ArgumentError, CheckpointError

Settings = dict[str, Any]

RULES = {
    "adam": "Adam",
    "adamw": "AdamW",
    "adamax": "Adamax",
    "sgd": "Momentum",
    "adagrad": "AdaGrad",
    "adadelta": "AdaDelta",
    "rmsprop": "RMSProp",
}


def _flag(help: str, type: Any = str, metavar: str | None = None, **more: Any) -> dict[str, Any]:
    return {"help": help, "type": type, "metavar": metavar, **more}


def _switch(help: str) -> dict[str, Any]:
    return {"help": help, "action": argparse.BooleanOptionalAction}


def _list(help: str, metavar: str) -> dict[str, Any]:
    return _flag(f"{help}; may be repeated", metavar=metavar, action="append")


TRAINING = {
    "passes": _flag("passes over the data, counted from the start of the run", int, "N"),
    "validation": _flag("the share of the samples to hold out, and stop by", float, "SHARE"),
    "patience": _flag("passes with no better validation cost that end the run", int, "N"),
    "batch_size": _flag("samples in a batch", int, "N"),
    "optimizer": _flag("the update rule", str.lower, choices=RULES),
    "learning_rate": _flag("default: the rule's own, and 0.01 for sgd", float, "RATE"),
    "momentum": _flag("for sgd", float, "M"),
    "weight_decay": _flag("default: the rule's own", float, "DECAY"),
    "clip_norm": _flag("the largest joint norm of the gradients", float, "NORM"),
    "seed": _flag("for initial weights, the order of samples and dropout", int, "N"),
    "weights": _flag("start from this weight file, or from another run's folder", metavar="PATH"),
    "accumulate": _flag("batches in one update", int, "N"),
    "precision": _flag("what layers compute in", choices=("float32", "bfloat16")),
    "ema": _flag("test and save a moving average of the weights", float, "DECAY"),
    "freeze": _list("leave the parameters that match as they are", "PATTERN"),
    "checkpoint_every": _flag("batches between saves, besides that after each pass", int, "N"),
    "log_every": _flag("batches between rows of the log", int, "N"),
}
LEARNT = {
    "label": _flag("the column to predict, if it is not named as its layer is", metavar="COLUMN"),
    "standardize": _switch("scale numbers to mean 0 and variance 1 (default: yes)"),
    "type": _list("for a config with no data types, as label=integer_value(10)", "LAYER=TYPE"),
}
AUTOMATIC = {
    "task": _flag("what the label holds (default: by its values)", choices=("classes", "numbers")),
    "categories": _list("columns to take as categories, such as codes that are numbers", "A,B"),
    "text": _list("columns to take as text", "A,B"),
}
COLUMNS = {
    "columns": _list("the columns that feed a data layer", "LAYER=A,B"),
    "drop": _list("columns that feed nothing", "A,B"),
    "missing": _flag("the number for an empty cell (default: the training mean)", float, "NUMBER"),
}
LAYOUT = {
    "delimiter": _flag(r"the character between cells; \t is a tab", metavar="CHAR"),
    "decimal": _flag("the decimal mark", metavar="MARK", choices=(".", ",")),
    "quote": _flag("the character around cells, or '' for none", metavar="CHAR"),
    "names": _flag("the columns' names, for a file with no header", metavar="A,B"),
    "header": {"help": "the first row is a header", "action": "store_const", "const": True},
    "skip_lines": _flag("lines above the header", int, "N"),
    "skip_footer": _flag("rows to leave out at the end", int, "N"),
    "encoding": _flag("for text that is not Unicode", metavar="NAME"),
    "day_first": _switch("whether 01/02/2024 is in February"),
}
ABOUT_COLUMNS = (*AUTOMATIC, *COLUMNS, "label", "standardize")
REMEMBERED = {**TRAINING, **LEARNT, **AUTOMATIC, **COLUMNS, **LAYOUT}
_DEFAULTS = {
    "passes": 10,
    "validation": 0,
    "patience": 8,
    "batch_size": 32,
    "optimizer": "adam",
    "seed": 0,
    "accumulate": 1,
    "precision": "float32",
    "checkpoint_every": 1000,
    "log_every": 10,
}
# A changed layout is safe: a run compares the samples themselves with those that it had.
_MAY_CHANGE = {"passes", "patience", "learning_rate", "checkpoint_every", "log_every", *LAYOUT}
_BOUNDS: dict[str, dict[str, float]] = {
    "learning_rate": {"above": 0},
    "momentum": {"least": 0, "below": 1},
    "weight_decay": {"least": 0},
    "clip_norm": {"above": 0},
    "validation": {"least": 0, "below": 1},
    "ema": {"above": 0, "below": 1},
    "missing": {"least": -3e38, "most": 3e38},
}
_FROM_ZERO = ("seed", "skip_lines", "skip_footer")


def spelling(name: str) -> str:
    """A setting as a flag."""
    return "--" + name.replace("_", "-")


def declare(parser: argparse.ArgumentParser, title: str, flags: Mapping[str, Any]) -> None:
    """Add a group of flags. One that is left out is None, so that a resume can tell."""
    group = parser.add_argument_group(title)
    for name, options in flags.items():
        default = f" (default: {_DEFAULTS[name]})" if name in _DEFAULTS else ""
        group.add_argument(spelling(name), **{**options, "help": options["help"] + default})


def given_settings(options: argparse.Namespace) -> Settings:
    """Those of the remembered flags that the command line has, checked."""
    given = {name: getattr(options, name, None) for name in REMEMBERED}
    given = {name: value for name, value in given.items() if value is not None}
    for name, value in given.items():
        if name in _BOUNDS:
            number(spelling(name), value, **_BOUNDS[name])
        elif REMEMBERED[name].get("type") is int:
            whole_number(spelling(name), value, int(name not in _FROM_ZERO), 2**32 - 1)
        elif "choices" in REMEMBERED[name]:
            one_of(spelling(name), value, REMEMBERED[name]["choices"])
    return given


def first_settings(given: Settings) -> Settings:
    """All settings of a new run."""
    settings = {**dict.fromkeys(REMEMBERED), **_DEFAULTS, **given}
    if settings["momentum"] is not None and settings["optimizer"] != "sgd":
        raise ArgumentError(f"--momentum needs --optimizer sgd, and not {settings['optimizer']}.")
    return settings


def resumed_settings(given: Settings, stored: Settings, folder: object) -> Settings:
    """All settings of a run that goes on. A flag that is left out keeps its stored value."""
    stored = first_settings(stored)
    for name, value in given.items():
        if _folded(name, value) != _folded(name, stored[name]) and name not in _MAY_CHANGE:
            before = "without " + spelling(name)
            if stored[name] is not None:
                before = "with " + written(name, stored[name])
            raise CheckpointError(
                f"The run in {folder} was started {before}, and cannot go on with "
                f"{written(name, value)}. Leave that flag out, or start another run from it with "
                f"--weights {folder} and a new --out."
            )
    return {**stored, **given}


def _folded(name: str, value: object) -> object:
    """Columns are found in any letter case."""
    if name == "standardize":
        return bool(value)
    return repr(value).casefold() if name in ABOUT_COLUMNS and name != "missing" else value


def written(name: str, value: object) -> str:
    """A setting as it is typed."""
    if value is False:
        return spelling(f"no_{name}")
    values = value if isinstance(value, list) else [value]
    return " ".join(spelling(name) + ("" if each is True else f" {each}") for each in values)


def names_in(lists: Sequence[str] | None) -> list[str]:
    """The names in some flags' values, each of which is written as a row of a CSV file."""
    rows = csv.reader((" ".join(each.split()) for each in lists or ()), skipinitialspace=True)
    return [name.strip() for row in rows for name in row]
