"""Putting a planned attention in the place of its nodes."""

import math
from typing import Any

import jax

from optax_mp._attention.terms import Terms
from optax_mp._core.warn import warn
from optax_mp._fusion import bands, kernels, plans
from optax_mp._fusion.plans import Attention, Finder
from optax_mp._fusion.support import Kernel
from optax_mp._programs import jaxprs
from optax_mp._programs.graph import Call, Value
from optax_mp._programs.running import Task, rewritten


def task_of(plan: Attention, kernel: Kernel | None) -> Task:
    of_kernel = plan.terms.mask_inputs.leaves if isinstance(plan.terms, Terms) else []
    leaves = list(dict.fromkeys([*plan.mask_inputs.leaves, *of_kernel]))

    def attend(arrays: list[Any], given: dict[Value, Any]) -> jax.Array:
        if kernel and isinstance(plan.terms, Terms):
            try:
                return kernels.attend(plan, kernel, arrays, given)
            except NotImplementedError as error:
                reason = str(error).rstrip(".") or "that declines it"
                for warning in plans.warnings_of(kernel, plan.scores.matmul, reason):
                    warn(warning)
        return bands.attend(plan, arrays, [given[x] for x in plan.mask_inputs.leaves])

    def run(operands: list[Any]) -> list[Any]:
        with jaxprs.on_its_mesh(plan.scores.matmul.equation):
            mixed = attend(plan.frame.taken(operands[:3]), dict(zip(leaves, operands[3:])))
            return [plan.frame.restored(mixed, 3)]

    operands = [*(x.value for x in plan.frame.operands[:3]), *leaves]
    return Task(operands, plan.value_matmul.matmul.results, run)


def fused(program: jaxprs.Program, kernel: Kernel) -> jaxprs.Program:
    """The program with the kernel in place of each attention that it takes.

    The others stay as they were traced.
    """
    finder = Finder(math.inf, kernel)
    call = Call(program, inlines=jaxprs.program_outside_kernels)
    schedule = rewritten(call, lambda x: [task_of(y, kernel) for y in finder.in_call(x)])
    for warning in finder.warnings():
        warn(warning)
    return program if schedule is None else jaxprs.traced_like(program, schedule)
