"""Every layer and metric, each beside a float64 reference that shares no code with it.

To add a case, append it to `CASES` or `METRIC_CASES` in its family's module. A new module in this
folder is found without being listed.
"""

import pkgutil
from importlib import import_module

_MODULES = [import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__)]

CASES = [case for module in _MODULES for case in getattr(module, "CASES", ())]
METRIC_CASES = [case for module in _MODULES for case in getattr(module, "METRIC_CASES", ())]
