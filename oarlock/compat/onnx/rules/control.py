"""Calls, loops and branches."""

from collections.abc import Sequence
from typing import Any

from oarlock.compat.onnx.builder import BOOL, INT64, Refusal, Tensor
from oarlock.compat.onnx.lowering import Lowering, lowers
from oarlock.compat.onnx.rules.shapes import reverse as reversed_along

_CALLS = "jit", "closed_call", "core_call", "checkpoint", "remat2", "remat", "composite"
_WITH_OWN_RULES = "custom_jvp_call", "custom_vjp_call", "custom_vmap_call"
_MARKS = "stop_gradient", "copy", "name", "optimization_barrier", "xla_metadata_value"
_PLACEMENTS = "device_put", "sharding_constraint", "reshard"


@lowers(*_CALLS, *_WITH_OWN_RULES, is_call=True, broadcasts=True)
def _call(b: Lowering, *arguments: Tensor, **settings: Any) -> list[Tensor]:
    traced = next(settings[key] for key in ("jaxpr", "call_jaxpr", "call") if key in settings)
    return b.run(traced, arguments, whole=False)


@lowers(*_MARKS, *_PLACEMENTS, is_call=True, broadcasts=True)
def _same(b: Lowering, *arguments: Tensor, **_: Any) -> Sequence[Tensor]:
    return arguments


@lowers("platform_index")
def _platform(b: Lowering, platforms: Sequence[Any]) -> Tensor:
    """`lax.platform_dependent` takes its default, or else the CPU's branch."""
    defaults = [at for at, each in enumerate(platforms) if each is None]
    if not (fitting := defaults or [at for at, each in enumerate(platforms) if "cpu" in each]):
        raise Refusal("with branches for accelerators alone")
    return b.constant(fitting[0], b.results[0].dtype)


@lowers("cond", is_call=True)
def _cond(b: Lowering, which: Tensor, *given: Tensor, branches: Any, **_: Any) -> list[Tensor]:
    if which.value is not None:
        return b.run(branches[int(which.value)], given)

    def from_branch(at: int) -> list[Tensor]:
        if at == len(branches) - 1:
            return b.run(branches[at], given)
        this = b.body([], lambda: b.run(branches[at], given), is_branch=True)
        later = b.body([], lambda: from_branch(at + 1), is_branch=True)
        dtypes, bodies = (
            [e.dtype for e in this.outputs],
            {"then_branch": this, "else_branch": later},
        )
        return _shaped(b, b.node("If", [b.op("Equal", which, at)], dtypes, bodies, here=True))

    return from_branch(0)


def _shaped(b: Lowering, made: list[Tensor]) -> list[Tensor]:
    for tensor, result in zip(made, b.results, strict=True):
        tensor.shape = result.shape
    return made


def _loop(b: Lowering, count: Any, goes_on: Tensor, start: Sequence[Tensor], turn: Any) -> Any:
    """`turn(number, goes_on, *carried)` gives `goes_on`, what is carried, and what is stacked."""
    body = b.body([(INT64, ()), (BOOL, ()), *((e.dtype, e.shape) for e in start)], turn)
    dtypes = [each.dtype for each in body.outputs[1:]]
    return b.node("Loop", [count, goes_on, *start], dtypes, {"body": body}, here=True)


@lowers("while", is_call=True)
def _while(b: Lowering, *given: Tensor, cond_nconsts: int, body_nconsts: int, **jaxprs: Any) -> Any:
    for_test, given = given[:cond_nconsts], given[cond_nconsts:]
    for_body, start = given[:body_nconsts], given[body_nconsts:]

    def goes_on(carried: Sequence[Tensor]) -> Tensor:
        return b.run(jaxprs["cond_jaxpr"], [*for_test, *carried])[0]

    def turn(number: Tensor, _: Tensor, *carried: Tensor) -> list[Tensor]:
        following = b.run(jaxprs["body_jaxpr"], [*for_body, *carried])
        if not (tests := goes_on(carried)).shape:
            return [goes_on(following), *following]
        # Under vmap, each sample has its own test, and keeps its values once that fails.
        for at, (new, old) in enumerate(zip(following, carried, strict=True)):
            spread = b.reshape(tests, [*tests.shape, *[1] * len(old.shape[len(tests.shape) :])])
            following[at] = b.where(spread, new, old)
            following[at].shape = old.shape
        return [anywhere(goes_on(following)), *following]

    def anywhere(tests: Tensor) -> Tensor:
        return b.call(lambda each: each.any(), tests)[0] if tests.shape else tests

    return _shaped(b, _loop(b, None, anywhere(goes_on(start)), start, turn))


@lowers("scan", is_call=True)
def _scan(
    b: Lowering, *given: Tensor, jaxpr: Any, length: Any, reverse: bool, **counts: Any
) -> Any:
    if "ft_in" in counts:  # As jax 0.12 has them.
        fixed, carried, _ = (len(list(each)) for each in counts["ft_in"].unpack())
    else:
        fixed, carried = counts["num_consts"], counts["num_carry"]
    shared, start, rows = given[:fixed], given[fixed : fixed + carried], given[fixed + carried :]

    def turn(number: Tensor, goes_on: Tensor, *state: Tensor) -> list[Tensor]:
        at = b.op("Sub", b.scalar(length - 1), number) if reverse else number
        now = [b.op("Gather", each, at, shape=each.shape[1:]) for each in rows]
        return [goes_on, *b.run(jaxpr, [*shared, *state, *now])]

    made = _loop(b, b.scalar(length), b.constant(True), start, turn)
    # After no turn at all, a runtime cannot know the shape of what was to be stacked.
    for at, result in enumerate(b.results[carried:], carried):
        stacked = b.reshape(made[at], result.shape)
        made[at] = reversed_along(b, stacked, [0]) if reverse else stacked
    return _shaped(b, made)
