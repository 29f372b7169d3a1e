"""A native kernel as a JAX primitive, with the plain operation for all that the kernel cannot do.

The kernels run the forward pass and the first backward pass, on a CPU device. Under `vmap`, in
forward mode, for a second derivative, and where the program is lowered for anything else, the plain
operation takes their place.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from oarlock.backend.native import library

Arrays = Sequence[Any]
"""Operands or results. One that is left out is None."""


class Kernel(ABC):
    """An operation with a native form. A subclass is a frozen dataclass of its settings.

    Attributes:
        differentiated: How many of the first results `backward` takes a gradient for.
        keeps: The positions of the results that `backward` reads.
    """

    differentiated = 1

    @property
    def keeps(self) -> tuple[int, ...]:
        return ()

    @abstractmethod
    def plain(self, *operands: Any) -> Arrays:
        """The results, by JAX's own operations."""

    @abstractmethod
    def forward(self, *operands: Any) -> Arrays:
        """The same results, by the library."""

    @abstractmethod
    def backward(self, operands: Arrays, kept: Arrays, d: Arrays, wanted: Sequence[bool]) -> Arrays:
        """From the results' gradients `d`, those of the operands. One not `wanted` may be None."""

    def has_gradients(self, wanted: Sequence[bool]) -> bool:
        """Whether `backward` can give these."""
        return True

    def takes_addend(self, *, backward: bool) -> bool:
        """Whether that pass has a keyword `addend`, which it adds to its first array."""
        return False

    def __call__(self, *operands: Any) -> Arrays:
        """The results, as JAX can transform them."""
        given = tuple(each is not None for each in operands)
        form = _Forward(self, given, library.in_use())
        results: Arrays = _kernel_p.bind(*_chosen(operands, given), form=form)
        return results


class ForwardOnly(Kernel):
    """One whose gradients are left to the plain operation."""

    def has_gradients(self, wanted: Sequence[bool]) -> bool:
        return False

    def backward(self, operands: Arrays, kept: Arrays, d: Arrays, wanted: Sequence[bool]) -> Arrays:
        raise NotImplementedError


def _chosen(values: Arrays, flags: Sequence[bool]) -> list[Any]:
    return [each for each, flag in zip(values, flags, strict=True) if flag]


def _placed(values: Arrays, flags: Sequence[bool], others: Arrays | None = None) -> list[Any]:
    """`values` where a flag is set, and elsewhere `others` or None."""
    remaining = iter(values)
    return [next(remaining) if it else others and others[at] for at, it in enumerate(flags)]


@dataclass(frozen=True)
class _Forward:
    """A kernel as a function of those operands that are `given`."""

    kernel: Kernel
    given: tuple[bool, ...]
    instruction_set: str

    def plain(self, *arrays: Any) -> list[Any]:
        return list(self.kernel.plain(*_placed(arrays, self.given)))

    def native(self, *arrays: Any, **addend: Any) -> list[Any]:
        with library.using(self.instruction_set):
            return list(self.kernel.forward(*_placed(arrays, self.given), **addend))

    def types(self, *avals: Any) -> list[Any]:
        return _result_types(self, avals)


@lru_cache(4096)
def _result_types(form: _Forward, avals: tuple[Any, ...]) -> list[Any]:
    return list(jax.make_jaxpr(form.native)(*avals).out_avals)


@dataclass(frozen=True)
class _Derivative:
    """Of the results that are `seeded`, by the operands that are `wanted`.

    Its arrays are the operands, the kept results, and then tangents or gradients.
    """

    forward: _Forward
    wanted: tuple[bool, ...]
    seeded: tuple[bool, ...]

    @property
    def instruction_set(self) -> str:
        kernel = self.forward.kernel
        wanted = list(map(bool, _placed(self.wanted, self.forward.given)))
        is_native = not any(self.seeded[kernel.differentiated :]) and kernel.has_gradients(wanted)
        return self.forward.instruction_set if is_native else library.PLAIN

    def split(self, arrays: Arrays) -> tuple[Arrays, Arrays, Arrays]:
        operands = len(self.wanted)
        known = operands + len(self.forward.kernel.keeps)
        return arrays[:operands], arrays[operands:known], arrays[known:]

    def _function(self, operands: Arrays) -> Callable[..., list[Any]]:
        def function(*varied: Any) -> list[Any]:
            return _chosen(self.forward.plain(*_placed(varied, self.wanted, operands)), self.seeded)

        return function

    def tangents(self, *arrays: Any) -> Any:
        operands, _, tangents = self.split(arrays)
        return jax.jvp(self._function(operands), _chosen(operands, self.wanted), list(tangents))[1]

    def plain(self, *arrays: Any) -> list[Any]:
        operands, _, d = self.split(arrays)
        return list(jax.vjp(self._function(operands), *_chosen(operands, self.wanted))[1](list(d)))

    def native(self, *arrays: Any, **addend: Any) -> list[Any]:
        (operands, kept, d), kernel = self.split(arrays), self.forward.kernel
        given, types = self.forward.given, self.forward.types(*map(jax.typeof, operands))
        d = _placed(d, self.seeded)[: kernel.differentiated]
        d = [jnp.zeros_like(types[at]) if it is None else it for at, it in enumerate(d)]
        wanted = list(map(bool, _placed(self.wanted, given)))
        with library.using(self.instruction_set):
            found = kernel.backward(_placed(operands, given), kept, d, wanted, **addend)
        return _chosen(found, wanted)

    def types(self, *avals: Any) -> list[Any]:
        return [each.to_tangent_aval() for each in _chosen(self.split(avals)[0], self.wanted)]


@dataclass(frozen=True)
class _WithAddend:
    """Its last array is added to the first result of `form`."""

    form: _Forward | _Derivative

    @property
    def instruction_set(self) -> str:
        return self.form.instruction_set

    def plain(self, *arrays: Any) -> list[Any]:
        first, *others = self.form.plain(*arrays[:-1])
        return [first + arrays[-1], *others]

    def native(self, *arrays: Any) -> list[Any]:
        return self.form.native(*arrays[:-1], addend=arrays[-1])

    def types(self, *avals: Any) -> list[Any]:
        return self.form.types(*avals[:-1])


_Form = _Forward | _Derivative | _WithAddend
_kernel_p: Any = Primitive("oarlock_kernel")
_tangent_p: Any = Primitive("oarlock_tangent")


def with_addend(equation: Any) -> Callable[..., Arrays] | None:
    """If it is a kernel's pass that can add one more array to its first result, that function."""
    form = equation.params["form"] if equation.primitive is _kernel_p else None
    if isinstance(form, _Derivative):
        adds = form.wanted[0] and form.forward.kernel.takes_addend(backward=True)
    else:
        adds = isinstance(form, _Forward) and form.kernel.takes_addend(backward=False)
    return partial(_kernel_p.bind, form=_WithAddend(form)) if form and adds else None


def backward_of(equation: Any, inputs: Arrays) -> tuple[Kernel, Arrays, Any, Sequence[int]] | None:
    """If it is a kernel's native backward pass from its first result alone, its parts.

    Those are the kernel, its operands, that result's gradient, and for each of the equation's
    outputs the operand whose gradient it is. `inputs` stand for the equation's.
    """
    form = equation.params["form"] if equation.primitive is _kernel_p else None
    if not isinstance(form, _Derivative) or form.instruction_set == library.PLAIN:
        return None
    operands, _, d = form.split(inputs)
    wanted = [at for at, it in enumerate(_placed(form.wanted, form.forward.given)) if it]
    return (form.forward.kernel, operands, d[0], wanted) if form.seeded == (True,) else None


def _plain_jvp(function: Callable[..., Any], primals: Arrays, tangents: Arrays) -> Any:
    varies = [type(each) is not ad.Zero for each in tangents]
    return jax.jvp(
        lambda *varied: function(*_placed(varied, varies, primals)),
        _chosen(primals, varies),
        _chosen(tangents, varies),
    )


def _plain_vmap(function: Callable[..., Any], arrays: Arrays, axes: Sequence[int | None]) -> Any:
    results = jax.vmap(function, tuple(axes))(*arrays)
    return results, [0] * len(results)


def _kernel_jvp(primals: Arrays, tangents: Arrays, *, form: _Form) -> Any:
    if not isinstance(form, _Forward):
        return _plain_jvp(form.plain, primals, tangents)
    results = _kernel_p.bind(*primals, form=form)
    wanted = tuple(type(each) is not ad.Zero for each in tangents)
    kept = [results[at] for at in form.kernel.keeps]
    derivative = _Derivative(form, wanted, (True,) * len(results))
    return results, _tangent_p.bind(*primals, *kept, *_chosen(tangents, wanted), form=derivative)


def _tangent_transpose(d: Arrays, *arrays: Any, form: _Derivative) -> list[Any]:
    operands, kept, tangents = form.split(arrays)
    seeded = tuple(type(each) is not ad.Zero for each in d)
    if not any(seeded):
        return [None] * len(arrays)
    backward = _Derivative(form.forward, form.wanted, seeded)
    found = _kernel_p.bind(*operands, *kept, *_chosen(d, seeded), form=backward)
    gradients = [
        each if ad.is_undefined_primal(it) else None  # type: ignore[no-untyped-call]
        for each, it in zip(found, tangents, strict=True)
    ]
    return [None] * (len(operands) + len(kept)) + gradients


def _kernel_transpose(d: Arrays, *arrays: Any, form: _Form) -> list[Any]:
    """A linear solver transposes its operator, which may hold a product or a backward pass."""
    is_linear = list(map(ad.is_undefined_primal, arrays))
    transposed = jax.linear_transpose(
        lambda *varied: form.plain(*_placed(varied, is_linear, arrays)),
        *(each.aval for each in _chosen(arrays, is_linear)),
    )
    return _placed(transposed(list(map(ad.instantiate_zeros, d))), is_linear)


def _lower(function: Callable[..., Any], context: Any, *arrays: Any) -> Any:
    return mlir.lower_fun(function, multiple_results=True)(context, *arrays)


def _lower_for_cpu(context: Any, *arrays: Any, form: _Form) -> Any:
    """XLA cannot partition a custom call. It would gather the operands on every device."""
    axes = context.module_context.axis_context
    is_whole = (
        axes.num_devices == 1
        if hasattr(axes, "num_devices")
        else {*axes.mesh.axis_names} == axes.manual_axes
    )
    is_native = is_whole and form.instruction_set != library.PLAIN
    # An export is run where the library may be absent.
    is_native &= not context.module_context.lowering_parameters.for_export
    return _lower(form.native if is_native else form.plain, context, *arrays)


@lru_cache(1024)
def _jitted(primitive: Primitive, form: _Form) -> Callable[..., Any]:
    return jax.jit(partial(primitive.bind, form=form))


def _eager(primitive: Primitive, *arrays: Any, form: _Form) -> Any:
    with jax.disable_jit(False):
        return _jitted(primitive, form)(*arrays)


def _define(primitive: Any, plain: Callable[[Any], Callable[..., Any]]) -> None:
    primitive.multiple_results = True
    primitive.def_impl(partial(_eager, primitive))
    batching.primitive_batchers[primitive] = lambda *given, form: _plain_vmap(plain(form), *given)
    mlir.register_lowering(primitive, lambda *given, form: _lower(plain(form), *given))


_define(_kernel_p, lambda form: form.plain)
_kernel_p.def_abstract_eval(lambda *avals, form: form.types(*avals))
ad.primitive_jvps[_kernel_p] = _kernel_jvp
ad.primitive_transposes[_kernel_p] = _kernel_transpose
mlir.register_lowering(_kernel_p, _lower_for_cpu, platform="cpu")

_define(_tangent_p, lambda form: form.tangents)
_tangent_p.def_abstract_eval(lambda *avals, form: form.forward.types(*form.split(avals)[0]))
ad.primitive_jvps[_tangent_p] = lambda *given, form: _plain_jvp(form.tangents, *given)
ad.primitive_transposes[_tangent_p] = _tangent_transpose
