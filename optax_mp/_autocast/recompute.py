"""What the derivative of a `scan` saves of each step, and what it computes again."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from optax_mp._autocast import primitives
from optax_mp._autocast.matmul_graph import Matmul, MatmulGraph
from optax_mp._autocast.origins import is_variable
from optax_mp._autocast.uses import Use, Uses
from optax_mp._programs import jaxprs
from optax_mp._programs.graph import Value
from optax_mp._programs.jaxprs import Equation


@dataclasses.dataclass(frozen=True)
class Saving:
    """A checkpoint's policy. It saves the results of matmuls, and of whatever may hide one."""

    logits: frozenset[tuple]  # the operands' shapes, for the matmuls that run again instead

    def __call__(self, primitive: Any, *avals: Any, **params: Any) -> bool:
        if primitive.name in jaxprs.MATMULS:
            return tuple(x.shape for x in avals[:2]) not in self.logits
        if primitive.name in jaxprs.CUSTOM_DERIVATIVES:
            return jaxprs.has_matmuls(params["call_jaxpr"])
        return bool(primitives.OPAQUE.search(primitive.name))


def _may_run_twice(body: MatmulGraph) -> bool:
    """Whether the body may be checkpointed.

    Effects, the user's own checkpoint and a hidden matmul each forbid it.
    """
    equations = jaxprs.equations(body.program)
    for position, calls in body.inner.items():
        kind = jaxprs.call_kind(equations[position])
        saves_nothing = kind in (None, "while") and any(call.matmuls for call in calls)
        if kind == "checkpoint" or saves_nothing or not all(map(_may_run_twice, calls)):
            return False
    draws_anew = any(jaxprs.name(x) == "rng_uniform" for x in equations)
    return not draws_anew and not jaxprs.has_effects(body.program)


def _elements(values: Iterable[Value]) -> int:
    """The number of elements in the values. A symbolic size counts as large."""
    sizes = (size if isinstance(size, int) else 1024 for x in values for size in [x.aval.size])
    return sum(sizes)


def _changing(body: MatmulGraph, constants: int) -> set[Value]:
    """The values that differ from step to step."""
    changing = set(body.inputs[constants:])
    for value in body.all_values():
        if not changing.isdisjoint(value.sources):
            changing.add(value)
    return changing


def _is_logits(matmul: Matmul, uses: Uses, changing: set[Value]) -> bool:
    """Whether a matmul makes a chunk of logits.

    To save those would undo what the loop over the chunks was written for.
    """
    is_last = matmul.result in uses[Use.CHOICE] and matmul.result not in uses[Use.MATMUL]
    return is_last and _elements([matmul.result]) > _elements(changing & set(matmul.operands))


def _least_bytes_without(body: MatmulGraph, computed: set[Value]) -> int:
    """What a plain derivative saves at the least: the matmuls' operands, and the factors."""
    operands = {x.viewed() for matmul in body.matmuls for x in matmul.operands}
    factors = set()
    for value in body.all_values():
        if value.name in primitives.NONLINEAR:
            factors.add(value)
        elif value.name == "mul" and all(is_variable(x) for x in value.sources):
            factors.update(x.viewed() for x in value.sources)
    return 2 * _elements(operands & computed) + 4 * _elements(factors & computed)


def saving(scan: Equation, body: MatmulGraph, uses: Uses) -> Saving | None:
    """The policy for the body of `scan`, or None if recomputing is unsafe or saves nothing."""
    if not body.matmuls or not _may_run_twice(body):
        return None
    constants, count = jaxprs.scan_parts(scan)
    changing = _changing(body, constants)
    logits = [x for x in body.matmuls if _is_logits(x, uses, changing)]
    saved = [x.result for x in body.matmuls if x not in logits]
    # A checkpoint saves the whole carry, which may be a buffer that a step reads one row of.
    carries = body.inputs[constants : constants + count]
    in_float32 = [*carries, *(x for x in saved if x in uses[Use.CHOICE])]
    with_it = 4 * _elements(in_float32) + 2 * _elements(set(saved) - uses[Use.CHOICE])
    computed = {x for x in changing if is_variable(x)} - set(body.inputs[constants + count :])
    if with_it > _least_bytes_without(body, computed):
        return None
    return Saving(frozenset(tuple(x.aval.shape for x in matmul.operands) for matmul in logits))
