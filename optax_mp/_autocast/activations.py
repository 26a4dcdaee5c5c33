"""An activation between two matmuls, whose derivative computes it again from its 16-bit input.

A GPU's compiler won't repeat a `tanh` or an `erf`, so it would keep that of each unrolled layer in
float32 for the backward pass. Computing it again, behind a barrier, changes no value.
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax
from jax import lax

from optax_mp._autocast.matmul_graph import MatmulGraph
from optax_mp._autocast.values import Values, as_traced, dtype_if_16_bits
from optax_mp._numerics.rounding import straight_through
from optax_mp._programs import jaxprs
from optax_mp._programs.graph import Node, Value, upstream
from optax_mp._programs.jaxprs import Atom, Program

_EXPENSIVE = {"tanh", "erf", "erfc", "logistic", "exp"}
_ELEMENTWISE = _EXPENSIVE | {"add", "sub", "mul", "div", "neg", "integer_pow", "square", "copy"}


class Activation(NamedTuple):
    source: Atom  # the result of the matmul before it
    positions: tuple[int, ...]  # of its equations, the last of which gives its result


def find(call: MatmulGraph) -> Iterator[Activation]:
    """The activations among the program's own equations.

    Those inside a loop are left to `recompute`.
    """
    places = {node: position for position, node in call.own.items()}
    returned = set(call.outputs)

    def is_a_part(node: Node) -> bool:
        return node.name in _ELEMENTWISE and node in places

    def later(x: Value) -> list[Value]:
        return [node.results[0] for node in call.readers[x] if is_a_part(node)]

    def is_narrow(source: Value) -> bool:
        """Whether to follow the value.

        The residual stream soon meets something else, so there is no need to.
        """
        return source not in returned and all(map(is_a_part, call.readers[source]))

    for matmul in call.own_matmuls.values() if call.site.trips == 1 else ():
        inside = upstream([matmul.result], lambda x: later(x) if is_narrow(x) else [])
        ends = [x for x in inside if not is_narrow(x)]
        nodes = sorted((x.node for x in inside - {matmul.result} if x.node), key=places.__getitem__)
        if ends != [x.results[0] for x in nodes[-1:]] or _EXPENSIVE.isdisjoint(
            x.name for x in nodes
        ):
            continue
        if all(x.name in jaxprs.MATMULS for x in call.readers[ends[0]]):
            yield Activation(matmul.equation.outvars[0], tuple(map(places.__getitem__, nodes)))


def recomputed(
    activation: Activation, program: Program, values: Values, result: jax.Array
) -> jax.Array:
    """`result`, with the derivative of a second copy of the activation."""
    stored, equations = values.stored(activation.source), jaxprs.equations(program)
    if dtype_if_16_bits(stored, activation.source) is None:
        return result
    copies = {id(activation.source): as_traced(lax.optimization_barrier(stored), activation.source)}
    for equation in (equations[position] for position in activation.positions):
        operands = [
            copies[id(x)] if id(x) in copies else values.as_traced(x) for x in equation.invars
        ]
        (copies[id(equation.outvars[0])],) = jaxprs.bind(equation, operands)
    return straight_through(copies[id(equation.outvars[0])], result)
