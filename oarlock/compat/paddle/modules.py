"""Standing in for Paddle's packages while a config or a data provider runs."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import invalidate_caches
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from oarlock.base.errors import ConfigError
from oarlock.compat.paddle.providers import PROVIDER_HELPERS
from oarlock.compat.paddle.trainer_config_helpers import HELPERS

_HELPER_MODULES = "activations attrs data_sources evaluators layers networks optimizers poolings"
_ABSENT = """BeamInput HookAttr bilinear_interp_layer block_expand_layer
    classification_error_printer_evaluator crop_layer cross_channel_norm_layer
    cross_entropy_over_beam ctc_error_evaluator ctc_layer detection_map_evaluator
    detection_output_layer gated_unit_layer gradient_printer_evaluator gru_step_naive_layer
    img_conv3d_layer img_pool3d_layer kmax_seq_score_layer lambda_cost maxframe_printer_evaluator
    maxid_printer_evaluator multibox_loss_layer nce_layer pad_layer pnpair_evaluator print_layer
    printer_layer priorbox_layer roi_pool_layer rotate_layer row_conv_layer sampling_id_layer
    scale_sub_region_layer selective_fc_layer seq_slice_layer spp_layer sub_nested_seq_layer
    sub_seq_layer switch_order_layer value_printer_evaluator warp_ctc_layer"""
_PYTHON_2 = {"xrange": range, "unicode": str, "basestring": str}

# sys.modules and sys.path belong to the whole process.
_lock = threading.RLock()


def _absent(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise ConfigError(f"oarlock cannot run Paddle's {name}. Take it out of the config.")

    return refuse


CONFIG_NAMES = {name: _absent(name) for name in _ABSENT.split()} | HELPERS | _PYTHON_2


def _stand_ins() -> dict[str, ModuleType]:
    helpers = "paddle.trainer_config_helpers"
    contents: dict[str, dict[str, Any]] = {
        "paddle": {},
        "paddle.trainer": {},
        "paddle.trainer.config_parser": CONFIG_NAMES,
        "paddle.trainer.PyDataProvider2": PROVIDER_HELPERS | _PYTHON_2,
        helpers: CONFIG_NAMES,
        **{f"{helpers}.{name}": CONFIG_NAMES for name in _HELPER_MODULES.split()},
    }
    modules: dict[str, ModuleType] = {}
    for name, content in contents.items():
        modules[name] = module = ModuleType(name)
        vars(module).update(content, __all__=list(content), __path__=[])
        parent, _, own = name.rpartition(".")
        if parent:
            setattr(modules[parent], own, module)
    return modules


@contextmanager
def paddle_importable(folder: Path) -> Iterator[None]:
    """Let the block import Paddle's modules, and those in `folder` and in the current one.

    Afterwards they are all forgotten, so that the next config gets its own. A real Paddle that
    was imported is put back.
    """
    with _lock:
        hidden = {name: sys.modules.pop(name) for name in list(sys.modules) if _is_paddle(name)}
        before, path = set(sys.modules), list(sys.path)
        own = [str(folder.absolute()), str(Path.cwd())]
        sys.modules.update(_stand_ins())
        sys.path[:0] = own
        invalidate_caches()
        # Cached bytecode is trusted for a file that changes within a second and keeps its size.
        caches, sys.dont_write_bytecode = sys.dont_write_bytecode, True
        try:
            yield
        finally:
            folders = {Path(each).resolve() for each in (*own, *(set(sys.path) - set(path)))}
            new = {name: sys.modules[name] for name in set(sys.modules) - before}
            local = {name for name in new if "." not in name and _is_in(new[name], folders)}
            for name in new:
                if _is_paddle(name) or name.partition(".")[0] in local:
                    del sys.modules[name]
            sys.modules.update(hidden)
            sys.path[:], sys.dont_write_bytecode = path, caches


def _is_paddle(name: str) -> bool:
    return name.partition(".")[0] == "paddle"


def _is_in(module: ModuleType, folders: set[Path]) -> bool:
    spec = getattr(module, "__spec__", None)
    places = spec and (spec.submodule_search_locations or [spec.origin or "/"])
    return any(Path(each).parent.resolve() in folders for each in places or ())
