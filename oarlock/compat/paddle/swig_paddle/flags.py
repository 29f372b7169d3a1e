"""The process's flags."""

from dataclasses import dataclass

from oarlock.backend.device import platform
from oarlock.base.checks import describe, one_of, whole_number
from oarlock.base.errors import ArgumentError


@dataclass
class _Flags:
    seed: int = 1
    # How often `paddle.v2` has drawn weights with that seed.
    draws: int = 0
    missing: str = "fail"
    start_pass: int | None = None
    save_dir: str | None = None
    init_model_path: str | None = None


FLAGS = _Flags()


def initPaddle(*args: str) -> None:
    """Set flags, each as "--name=value", for the machines and trainers that are made from now on.

    `seed`, `save_dir`, `init_model_path`, `start_pass` and `load_missing_parameter_strategy`
    count, and `prev_batch_state` is refused. Any other, such as `use_gpu` or `trainer_count`, is
    accepted and ignored. Calling this is optional.
    """
    flags = _Flags()
    for arg in args:
        if not (isinstance(arg, str) and arg.startswith("-")):
            raise ArgumentError(f'A flag is text such as "--seed=1", got {describe(arg)}.')
        name, _, value = arg.lstrip("-").partition("=")
        if name in ("seed", "start_pass"):
            given = int(value) if value.isdecimal() else value
            setattr(flags, name, whole_number(f"--{name}", given, least=0, most=2**31 - 1))
        elif name in ("save_dir", "init_model_path"):
            setattr(flags, name, value)
        elif name == "load_missing_parameter_strategy":
            flags.missing = one_of(f"--{name}", value, ("fail", "rand", "zero"))
        elif name == "prev_batch_state" and value.lower() not in ("0", "false"):
            raise ArgumentError("oarlock keeps no recurrent state between batches. Remove " + arg)
    vars(FLAGS).update(vars(flags))


def isUsingGpu() -> bool:
    """Whether JAX computes on a GPU."""
    return platform() == "gpu"


def isGpuVersion() -> bool:
    """Whether there is a GPU to compute on, which JAX then does."""
    return isUsingGpu()


def setUseGpu(useGpu: bool) -> None:
    """It is ignored, as `--use_gpu` is: JAX picks the device."""


def getTrainerCount() -> int:
    """1, whatever `--trainer_count` said: a batch is not split among threads."""
    return 1
