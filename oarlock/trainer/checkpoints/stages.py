"""A stage of a run: its rules, their settings and its losses, as JSON that can be compared."""

import platform
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from oarlock.base.errors import CheckpointError
from oarlock.base.urls import Location
from oarlock.trainer.checkpoints.refitting import injected_settings
from oarlock.trainer.rules.fingerprints import Fingerprint, digest, numbers_in
from oarlock.trainer.session import Session

Stage = dict[str, Any]

_RULES_LIBRARIES = ("oarlock", "jax", "optax", "python")
_LIBRARIES = (*_RULES_LIBRARIES, "equinox", "flax", "peft", "torch", "transformers")
OWN_FOLDER = "give this run a folder of its own"


def stage_of(session: Session) -> Stage:
    """That of the script, as it calls `train`."""
    options, graph = session.options, session.graph
    pins = {
        name: graph.code[name].pin for name in graph.code.keys() & graph.needed_for(graph.costs)
    }
    gradient = options.gradient and numbers_in(options.gradient)
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
    rules = [each.unwrapped for each in session.rules]
    return {
        "rules": [
            list(m.fingerprint(it)) for m, it in zip(options.rule_makers, rules, strict=True)
        ],
        "injected": injected_settings(session),
        "options": digest((options.clip_norm, options.precision, gradient)),
        "losses": {name: pin.digest for name, pin in sorted(pins.items()) if pin and pin.digest},
        "versions": {name: str(it) for name, it in versions.items() if it}
        | {"python": ".".join(platform.python_version_tuple()[:2])},
    }


def require_same_rules(path: Location, ours: Stage, theirs: Stage) -> None:
    """After an upgrade a rule may only look like another, so that is a warning."""
    upgraded = is_upgraded(ours, theirs)
    for new, old in _rules(ours, theirs):
        is_other = new.kind != old.kind or (new.own != old.own and new.code != old.code)
        if is_other and not upgraded:
            raise CheckpointError(
                f"Cannot resume from {path}: it was trained with the rule {_named(old)}, "
                f"and this run has {_named(new)}. Resume with that rule, or {OWN_FOLDER}."
            )
        if is_other and (new.kind, new.own) != (old.kind, old.own):
            _warn(f"The run in {path} had the rule {_named(old)}, and now {_named(new)}.")


def warn_of_edits(folder: str, ours: Stage, theirs: Stage) -> None:
    """A library's upgrade changes traces and bytecode, which then tell nothing."""
    if not is_upgraded(ours, theirs, _LIBRARIES):
        for name, traced in ours["losses"].items():
            if theirs["losses"].get(name, traced) != traced:
                _warn(
                    f"The function of {name!r} computes something else than it did in the run "
                    f"in {folder}, whose weights are used. To start anew, {OWN_FOLDER}."
                )
    if not is_upgraded(ours, theirs):
        for new, old in _rules(ours, theirs):
            if new.own and new.code != old.code:
                _warn(f"The code of the rule {_named(new)} has changed since {folder} had it.")


def settings_differ(ours: Stage, theirs: Stage) -> bool:
    """After an upgrade, only the plain numbers of built-in rules can be compared."""
    if any(ours[name] != theirs[name] for name in ("options", "injected")):
        return True
    if is_upgraded(ours, theirs):
        return any(
            new.settings != old.settings for new, old in _rules(ours, theirs) if not new.code
        )
    # The only code in a rule that is not the user's own is that of its schedule.
    return any(
        new.settings != old.settings or (not new.own and new.code != old.code)
        for new, old in _rules(ours, theirs)
    )


def _rules(ours: Stage, theirs: Stage) -> Iterator[tuple[Fingerprint, Fingerprint]]:
    for new, old in zip(ours["rules"], theirs["rules"], strict=False):
        yield Fingerprint(*new), Fingerprint(*old)


def is_upgraded(ours: Stage, theirs: Stage, libraries: tuple[str, ...] = _RULES_LIBRARIES) -> bool:
    """Whether one of these has another version in the two."""
    new, old = ours["versions"], theirs["versions"]
    return any(new[name] != old[name] for name in libraries if name in new and name in old)


def _named(rule: Fingerprint) -> str:
    first, *parts = [*rule.kind, *rule.own]
    return f"{first} ({', '.join(parts)})" if parts else first


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=1)
