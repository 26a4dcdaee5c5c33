"""Which of a function's inputs each of its values is computed from."""

from collections.abc import Callable
from typing import NamedTuple

import jax

from optax_mp._core import jaxprs
from optax_mp._core.jaxprs import Atom, Program
from optax_mp._core.trees import PyTree, by_path

Sources = frozenset[str]


class Flow(NamedTuple):
    results: dict[str, Sources]  # by the result's path, the paths of the inputs behind it
    differences: list[tuple[Sources, Sources]]  # for each subtraction, those of its two sides


def _follow(program: Program, inputs: list[Sources], differences: list) -> list[Sources]:
    jaxpr = jaxprs.bare(program)
    known = dict(zip(jaxpr.invars, inputs))

    def read(atom: Atom) -> Sources:
        return frozenset() if jaxprs.is_literal(atom) else known.get(atom, frozenset())

    for equation in jaxprs.equations(program):
        operands = list(map(read, equation.invars))
        results = [frozenset().union(*operands)] * len(equation.outvars)
        if jaxprs.call_kind(equation) == "call":
            results = _follow(jaxprs.inner_programs(equation)[0], operands, differences)
        elif jaxprs.name(equation) == "sub":
            differences.append(tuple(operands))
        known.update(zip(equation.outvars, results))
    return list(map(read, jaxpr.outvars))


def trace(fn: Callable[[PyTree], PyTree], tree: PyTree) -> Flow:
    """Traces `fn(tree)`. A loop's or a branch's results count as computed from all its inputs."""
    program, result = jax.make_jaxpr(fn, return_shape=True)(tree)
    differences: list = []
    sources = _follow(program, [frozenset([path]) for path in by_path(tree)], differences)
    return Flow(dict(zip(by_path(result), sources)), differences)
