"""Reading and checking a solver's settings, and finding its nets."""

import errno
import math
import os
from pathlib import Path
from typing import NamedTuple

from oarlock.base.errors import ConfigError, MissingFileError, choices
from oarlock.base.files import PathLike, as_path, refuse_url
from oarlock.compat.caffe.definitions import Definition, definition_of
from oarlock.compat.caffe.rules import RULES
from oarlock.proto.caffe_pb2 import TEST, TRAIN, NetParameter, NetState, SolverParameter
from oarlock.proto.io import read_message

_TRAIN_NETS = ("net", "net_param", "train_net", "train_net_param")
_OF_THE_OPTIMIZER = ("momentum", "momentum2", "rms_decay", "delta", "weight_decay")
_FIXED = ("type", "regularization_type", "iter_size", "clip_gradients")


class Settings(NamedTuple):
    """A solver's message, and the file that it came from, if any."""

    message: SolverParameter
    path: Path | None

    @property
    def origin(self) -> str:
        return str(self.path or "The solver")

    def error(self, complaint: str) -> ConfigError:
        return ConfigError(f"{self.origin} {complaint}")

    def snapshot_prefix(self) -> str:
        """Without a prefix it is the solver file's stem, and in a folder that stem is added."""
        prefix, own = self.message.snapshot_prefix, self.path or Path("solver")
        if not prefix:
            return str(own.with_suffix(""))
        refuse_url(prefix, f"The snapshot_prefix of {self.origin}")
        is_folder = prefix.endswith(("/", os.sep)) or os.path.isdir(prefix)
        return os.path.join(prefix, own.stem) if is_folder else prefix


def settings_of(source: PathLike | SolverParameter | Settings) -> Settings:
    """A copy of the settings in a file or a message, with `type` for the older `solver_type`."""
    if isinstance(source, SolverParameter | Settings):
        message, origin = source if isinstance(source, Settings) else (source, None)
        settings = Settings(SolverParameter.FromString(message.SerializeToString()), origin)
    else:
        path = as_path(source, "The solver")
        settings = Settings(read_message(path, [SolverParameter]), path)
    given = settings.message
    if given.HasField("solver_type"):
        if given.HasField("type"):
            raise settings.error("has both type and the older solver_type. Keep type alone.")
        enum = SolverParameter.SolverType.Name(given.solver_type)
        given.type = next(name for name in RULES if name.upper() == enum)
        given.ClearField("solver_type")
    return settings


def check_settings(settings: Settings) -> None:
    """Refuse what no solver can run."""
    given = settings.message
    for field, known in (("type", RULES), ("regularization_type", ("L1", "L2"))):
        if (name := getattr(given, field)) not in known:
            raise settings.error(f"has the {field} {name!r}. {choices(name, known)}")
    for descriptor, value in given.ListFields():
        if isinstance(value, float) and not math.isfinite(value):
            raise settings.error(f"has {descriptor.name}: {value}, which must be finite.")
    counts = {"iter_size": 1, "average_loss": 1, "display": 0, "snapshot": 0, "test_interval": 0}
    for field, least in {**counts, "max_iter": 0}.items():
        if (count := getattr(given, field)) < least:
            raise settings.error(f"has {field}: {count}, which must be at least {least}.")
    if given.type in ("AdaGrad", "RMSProp") and given.momentum:
        raise settings.error(f"has a momentum, which {given.type} cannot use. Remove it.")
    fractions = {"RMSProp": ["rms_decay"], "Adam": ["momentum", "momentum2"]}
    for field in fractions.get(given.type, ()):
        if not 0 <= (value := getattr(given, field)) < 1:
            raise settings.error(f"has {field}: {value:g}, which must be at least 0 and below 1.")


def refuse_changes(first: SolverParameter, now: SolverParameter) -> None:
    """Refuse a change to a setting that a solver has read once, since it would have no effect."""
    for field in (*_OF_THE_OPTIMIZER, *_FIXED):
        if getattr(now, field) != getattr(first, field):
            way = "make another solver" if field in _FIXED else f"set solver.optimizer.{field}"
            raise ConfigError(f"solver.param.{field} cannot change. Put it back, and {way}.")


def train_net(settings: Settings) -> Definition:
    """The train net, in its state."""
    given = settings.message
    named = [field for field in _TRAIN_NETS if given.HasField(field)]  # type: ignore[arg-type]
    if len(named) != 1:
        found = f"both {named[0]} and {named[1]}" if named else "no net to train"
        raise settings.error(f"names {found}. Give exactly one of {', '.join(_TRAIN_NETS)}.")
    net = _in_state(settings, getattr(given, named[0]), TRAIN, given.train_state)
    if net.message.state.phase != TRAIN:
        # The training step runs layers in training mode, unless they say otherwise.
        for layer in net.message.layer:
            layer.phase = layer.phase if layer.HasField("phase") else TEST
    return net


def test_nets(settings: Settings) -> list[Definition]:
    """One net for each `test_iter`, each in its state."""
    given, count = settings.message, len(settings.message.test_iter)
    sources: list[str | NetParameter] = [*given.test_net_param, *given.test_net]
    if given.HasField("net") or given.HasField("net_param"):
        generic = given.net_param if given.HasField("net_param") else given.net
        sources += [generic] * (count - len(sources))
    if len(sources) != count:
        raise settings.error(
            f"has {count} test_iter for {len(sources)} test net(s). Each test_iter needs a "
            "test_net, or a `net` that serves both phases, and each test_net needs a test_iter."
        )
    if len(given.test_state) not in (0, count):
        raise settings.error(f"has {len(given.test_state)} test_state for {count} test net(s).")
    if count and given.test_interval <= 0:
        raise settings.error(
            f"has test nets, but an invalid test_interval of {given.test_interval}. Give one above "
            "0, or remove test_iter."
        )
    if min(given.test_iter, default=1) < 1:
        raise settings.error(f"has test_iter: {min(given.test_iter)}, which must be at least 1.")
    states = given.test_state or [NetState()] * count
    return [
        _in_state(settings, each, TEST, state) for each, state in zip(sources, states, strict=True)
    ]


def _in_state(
    settings: Settings, source: str | NetParameter, phase: int, own: NetState
) -> Definition:
    if isinstance(source, str) and not os.path.exists(source):
        raise MissingFileError(
            errno.ENOENT,
            f"{settings.origin} names the net {source!r}, which does not exist. As in Caffe, paths "
            f"start from the working directory, {os.getcwd()}.",
        )
    net = definition_of(source, f"the net inside {settings.path or 'the solver'}")
    state = NetState(phase=phase)  # type: ignore[arg-type]
    state.MergeFrom(net.message.state)
    state.MergeFrom(own)
    net.message.state.CopyFrom(state)
    return net
