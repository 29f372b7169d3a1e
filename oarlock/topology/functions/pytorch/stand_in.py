"""What a loss gets in place of a module."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from oarlock.base.errors import ConfigError
from oarlock.topology.functions.aten.promotion import cast
from oarlock.topology.functions.function import Padded
from oarlock.topology.functions.pytorch import hugging_face, repetition, structure
from oarlock.topology.functions.pytorch.attributes import Attributes
from oarlock.topology.functions.pytorch.exporting import Call, Submodule
from oarlock.topology.functions.pytorch.interpreter import Interpreter
from oarlock.topology.functions.pytorch.programs import Programs
from oarlock.topology.functions.pytorch.skeleton import Skeleton
from oarlock.topology.functions.pytorch.tensors import as_array, jax_dtype

_LISTING = {
    *("parameters", "buffers", "children", "modules", "items", "keys", "values"),
    *("named_parameters", "named_buffers", "named_children", "named_modules"),
    *("get_parameter", "get_buffer", "get_submodule"),
}
"""The methods that look tensors and modules up, and compute nothing."""

_CHANGING = {
    *("requires_grad_", "apply", "load_state_dict", "set_adapter", "disable_adapter_layers"),
    *("to", "type", "float", "double", "half", "bfloat16"),
}


class Run:
    """The state of a module during one call of a loss.

    Attributes:
        arrays: The current value of each tensor, by name.
        written: The names of those that the module has assigned to.
    """

    def __init__(
        self,
        skeleton: Skeleton,
        programs: Programs,
        arrays: Mapping[str, Any],
        key: jax.Array,
        fields: Sequence[Padded],
        held: Collection[str],
    ) -> None:
        """`fields` are the batch's sequences. The modules `held` stay in evaluation mode."""
        self.skeleton = skeleton
        self.arrays = dict(arrays)
        self.written: set[str] = set()
        self.module = skeleton.copy()
        self._paths = {id(each): path for path, each in self.module.named_modules()}
        self._programs, self._key, self._fields, self._held = programs, key, fields, held
        self._calls, self._depth = 0, repetition.stack_depth()
        self._assigned: Attributes = {}

    def call(self, module: Any, attribute: str, arguments: Any) -> Any:
        """Compute a method of one of the modules, or with no `arguments` an attribute."""
        if attribute in ("__call__", "forward"):
            arguments = hugging_face.with_own_padding(module, self._fields, *arguments)
        template, given = structure.split((arguments, self._assigned), _is_array)
        given = [as_array(each) if torch.is_tensor(each) else each for each in given]
        arrays = [_narrowed(each) if isinstance(each, np.ndarray) else each for each in given]
        training = frozenset(
            path for path, each in self.module.named_modules() if each.training
        ).difference(self._held)
        program = self._programs.get(
            Call(self._paths[id(module)], attribute, template, training), arrays
        )

        def value(source: Any) -> Any:
            if isinstance(source, structure.Slot):
                return arrays[source.index]
            return self.array(source) if isinstance(source, str) else _narrowed(source)

        self._calls += 1
        key, inputs = jax.random.fold_in(self._key, self._calls), list(map(value, program.sources))

        def run(key: jax.Array, inputs: Sequence[Any]) -> list[Any]:
            return Interpreter(program.graph, key).run(inputs)

        repetition.refuse_repeated_draws(run, key, inputs, self._depth)
        results, outputs = [], run(key, inputs)
        for target, output in zip(program.targets, outputs, strict=True):
            if target is None:
                results.append(output)
            elif target not in program.discarded:
                is_trained = target in self.skeleton.trained
                self.arrays[target] = output if is_trained else jax.lax.stop_gradient(output)
                self.written.add(target)
        returned, assigned = structure.joined(program.result, results)
        stale = {
            (path, name) for path, _, name in (k.rpartition(".") for k in program.targets if k)
        }
        self._assigned = {k: v for k, v in self._assigned.items() if k not in stale} | assigned
        return self.translated(returned)

    def attribute(self, module: Any, name: str) -> Any:
        """An attribute of one of the modules, as the calls so far have left it."""
        at = self._paths.get(id(module), ""), name
        return self._assigned[at] if at in self._assigned else getattr(module, name)

    @contextmanager
    def setting(self, name: str, value: Any) -> Iterator[None]:
        """Meanwhile, every module that has this attribute has another value for it."""
        modules = self.module.named_modules()
        changed = {(path, name): value for path, each in modules if name in vars(each)}
        self._assigned |= changed
        try:
            yield
        finally:
            self._assigned = {k: v for k, v in self._assigned.items() if k not in changed}

    def array(self, name: str) -> Any:
        """The value of one of the module's tensors."""
        if name in self.arrays:
            return self.arrays[name]
        if name in self.skeleton.constants:
            return _narrowed(self.skeleton.constants[name])
        empty = self.skeleton.tensors[name]
        return jnp.zeros(tuple(empty.shape), jax_dtype(empty.dtype))

    def translated(self, value: Any) -> Any:
        """With arrays for the module's tensors, and stand-ins for its submodules."""

        def leaf(each: Any) -> Any:
            if isinstance(each, Submodule):
                each = self.module.get_submodule(each.path)
            if isinstance(each, torch.nn.Module):
                return StandIn(self, each)
            name = self.skeleton.name_of(each)
            return each if name is None else self.array(name)

        return structure.mapped(leaf, value)

    def owns(self, module: Any) -> bool:
        """Whether it is one of the modules, and not a new one such as a slice of a Sequential."""
        return id(module) in self._paths


def _is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray | torch.Tensor)


def _narrowed(constant: Any) -> jax.Array:
    dtype = jax.dtypes.canonicalize_dtype(constant.dtype)
    if constant.dtype.kind in "iu" and dtype != constant.dtype:
        # `cast` refuses one that does not fit, unless it stands for "no limit".
        limits = np.iinfo(dtype)
        for each in np.unique(constant[(constant < limits.min) | (constant > limits.max)]):
            cast(int(each), constant.dtype)
        constant = constant.clip(limits.min, limits.max)
    return jnp.asarray(constant, dtype)


class StandIn:
    """A module whose calls take and give JAX arrays. Its tensors are JAX arrays too."""

    _run: Run
    _module: Any

    def __init__(self, run: Run, module: Any) -> None:
        vars(self).update(_run=run, _module=module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._run.owns(self._module):
            return self._run.call(self._module, "__call__", (args, kwargs))
        (value,) = args
        for each in self:
            value = each(value)
        return value

    def __getattr__(self, name: str) -> Any:
        run, module = self._run, self._module
        if name in _CHANGING:
            raise self._unchangeable(f"call {name}")
        value = run.attribute(module, name)
        if name in _LISTING and inspect.ismethod(value):
            return partial(self._listed, value)
        if inspect.isroutine(value):
            return lambda *args, **kwargs: run.call(module, name, (args, kwargs))
        if torch.is_tensor(value) and run.skeleton.name_of(value) is None:
            return run.call(module, name, None)
        return value if name == "config" else run.translated(value)

    def __setattr__(self, name: str, value: Any) -> None:
        raise self._unchangeable(f"set {name}")

    def __getitem__(self, key: Any) -> Any:
        return self._run.translated(self._module[key])

    def __iter__(self) -> Iterator[Any]:
        return map(self._run.translated, self._module)

    def __len__(self) -> int:
        return len(self._module)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<{type(self._module).__name__}, on JAX arrays>"

    def train(self, mode: bool = True) -> "StandIn":
        """Set the mode, for the rest of this call of the loss."""
        self._module.train(mode)
        return self

    def eval(self) -> "StandIn":
        """Go into evaluation mode, for the rest of this call of the loss."""
        return self.train(False)

    def disable_adapter(self) -> AbstractContextManager[None]:
        """As in `peft`: meanwhile, calls run the base model."""
        if self._module.active_peft_config.peft_type != "LORA":
            raise self._unchangeable("disable an adapter other than LoRA")
        return self._run.setting("_disable_adapters", True)

    def state_dict(self) -> Any:
        """The parameters and buffers by name."""
        return self._run.translated(dict(self._module.state_dict(keep_vars=True)))

    def _listed(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        found = method(*args, **kwargs)
        if isinstance(found, torch.Tensor | torch.nn.Module):
            return self._run.translated(found)
        return map(self._run.translated, found)

    def _unchangeable(self, action: str) -> ConfigError:
        return ConfigError(
            f"A loss cannot {action} on the module ({type(self._module).__name__}). Change the "
            "module before from_torch, or write a method of it that does so and computes."
        )
