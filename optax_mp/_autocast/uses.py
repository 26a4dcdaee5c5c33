"""What the results of matmuls are used for."""

import enum
from collections.abc import Collection, Iterable, Mapping, Sequence

from optax_mp._autocast import matmul_graph, primitives
from optax_mp._autocast.matmul_graph import MatmulGraph
from optax_mp._programs import jaxprs
from optax_mp._programs.graph import Node, Value, upstream
from optax_mp._programs.precision import KEYS_NAME


class Use(enum.Enum):
    """What a matmul's result may reach, with no other matmul in between."""

    MATMUL = enum.auto()
    CHOICE = enum.auto()  # a max, and so a softmax; an argmax, a top-k or a sort
    ILL_CONDITIONED = enum.auto()  # a sine or a cosine, a factorization or a solve
    RESULT = enum.auto()  # of the user's function
    RESULT_UNREDUCED = enum.auto()  # the same, with no sum or other reduction on the way either
    SCORES = enum.auto()  # of an attention, as its queries or its keys


Uses = dict[Use, set[Value]]


def before(ends: Iterable[Value], stops: Collection[str] = ()) -> set[Value]:
    """The values that reach one of `ends` with no matmul, and none of `stops`, in between."""

    def sources(value: Value) -> Sequence[Value]:
        return [] if value.name in jaxprs.MATMULS or value.name in stops else value.sources

    return upstream(ends, sources)


def is_a_layer(dot: matmul_graph.Matmul | Node) -> bool:
    _, (batch_axes, _) = jaxprs.dimension_numbers(dot.equation)
    return not batch_axes and sum(bool(x.origin.argument) for x in dot.operands) == 1


def is_attention(matmul: matmul_graph.Matmul, uses: Uses) -> bool:
    """Whether it makes scores that weigh the operand of another matmul, and reads no weight."""
    if jaxprs.name(matmul.equation) != "dot_general" or is_a_layer(matmul):
        return False
    return matmul.result in uses[Use.CHOICE] and matmul.result in uses[Use.MATMUL]


def find(call: MatmulGraph, outside: Mapping[Use, Iterable[Value]]) -> Uses:
    """The values that have each use.

    `outside` has the results of `call` that its caller uses in each way.
    """

    def reaching(use: Use, ends: Iterable[Value] = ()) -> set[Value]:
        return before([*ends, *outside.get(use, ())])

    uses = {
        Use.MATMUL: reaching(Use.MATMUL, (x for matmul in call.matmuls for x in matmul.operands)),
        Use.CHOICE: reaching(Use.CHOICE, call.compared()),
        Use.ILL_CONDITIONED: reaching(Use.ILL_CONDITIONED, call.ill_conditioned()),
        Use.RESULT: reaching(Use.RESULT),
        Use.RESULT_UNREDUCED: before(outside.get(Use.RESULT_UNREDUCED, ()), primitives.REDUCTIONS),
    }
    readers: list = [matmul for matmul in call.matmuls if is_attention(matmul, uses)]
    readers += (x for x in call.walk() if x.name == "name" and x.params["name"] == KEYS_NAME)
    return uses | {Use.SCORES: reaching(Use.SCORES, (x for y in readers for x in y.operands))}


def of_function(call: MatmulGraph) -> Uses:
    return find(call, {Use.RESULT: call.outputs, Use.RESULT_UNREDUCED: call.outputs})


def go_only_into(matmuls: Iterable[matmul_graph.Matmul], call: MatmulGraph) -> set[Value]:
    """The values that nothing reads but these matmuls, directly or through views."""
    readers = {matmul.result for matmul in matmuls}
    values = set(call.all_values())

    def is_view(value: Value) -> bool:
        return value.equation is None or value.name in jaxprs.VIEWS

    read_otherwise = [x for y in values if not is_view(y) and y not in readers for x in y.sources]
    return values - upstream(
        read_otherwise + call.outputs, lambda x: x.sources if is_view(x) else ()
    )
