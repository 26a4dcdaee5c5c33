"""Slicing a node that runs programs: a branch, or a function with a custom derivative."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from optax_mp._core import jaxprs
from optax_mp._slicing.cuts import Cut
from optax_mp._slicing.dag import Dag, Node, Run
from optax_mp._slicing.piece import Piece, Slice, Step
from optax_mp._slicing.rules import RULES, Rule


class _Sliced:
    """A program that gives slices of its results, from slices of its inputs.

    Attributes:
        input_cuts: For each input that it reads, how. None if the results can't be sliced so.
    """

    def __init__(self, program: jaxprs.Program, cuts: Sequence[Cut | None]) -> None:
        self._dag = Dag(program, inlines=jaxprs.CUSTOM_DERIVATIVES)
        self._wanted = list(map(Slice, self._dag.outputs, cuts))
        goals = [Step(x.var.node, x.cut) for x in self._wanted if x.cut and x.var.node]
        self.input_cuts: dict[int, Cut | None] | None = None
        if self._dag.effects or any(step.operands() is None for step in goals):
            return
        self._piece = Piece(goals, lambda x: x.step().operands() is not None)
        self._reads = [*self._piece.reads, *(x for x in self._wanted if not (x.cut and x.var.node))]
        # What it reads must be an input, or follow from those that it gets whole.
        self._given = [x for x in self._reads if x.var in self._dag.inputs and x.cut]
        whole = self._dag.inputs_behind(x.var for x in self._reads if x not in self._given)
        found = {x.var: x.cut for x in self._given}
        if len(found) == len(set(self._given)) and whole.isdisjoint(found):
            found |= dict.fromkeys(whole)
            self.input_cuts = {i: found[x] for i, x in enumerate(self._dag.inputs) if x in found}

    def __call__(self, inputs: Sequence[Any], rows: jax.Array) -> list[Any]:
        values = {x: inputs[self._dag.inputs.index(x.var)] for x in self._given}
        others = [x for x in self._reads if x not in values]
        for x, whole in zip(others, Run(self._dag, inputs).values_of([x.var for x in others])):
            values[x] = x.cut.rows(whole, rows) if x.cut else whole
        for step, results in self._piece.run(values, rows).items():
            values |= zip(step.results, results)
        return [values[x] for x in self._wanted]


def _functions(node: Node, cut: Cut) -> list[_Sliced]:
    return [_Sliced(x, [cut] * len(node.results)) for x in jaxprs.inner_programs(node.equation)]


def _cuts(node: Node, cut: Cut) -> list[Cut | None] | None:
    length = node.results[0].shape[cut.axis : cut.axis + 1]
    if any(x.shape[cut.axis : cut.axis + 1] != length for x in node.results):
        return None
    found: dict[int, Cut | None] = {}
    for function in _functions(node, cut):
        if function.input_cuts is None:
            return None
        if any(found.setdefault(index, x) != x for index, x in function.input_cuts.items()):
            return None
    first = int(node.name == "cond")  # its index comes before the branches' inputs
    return [found.get(index - first) for index in range(len(node.operands))]


def _run_branch(node: Node, cut: Cut, operands: list[Any], rows: jax.Array) -> list[Any]:
    index, *inputs = operands
    branches = [jax.make_jaxpr(function)(inputs, rows) for function in _functions(node, cut)]
    return jaxprs.with_programs(node.equation, [index, *inputs, rows], branches)


def _sliced_rule(
    node: Node, rule: Callable, avals: list[Any], given: list[Cut | None], wanted: list[Cut | None]
) -> _Sliced:
    sliced = _Sliced(jax.make_jaxpr(rule)(*avals), wanted)
    if sliced.input_cuts is None or any(given[i] != cut for i, cut in sliced.input_cuts.items()):
        raise TypeError(
            f"The custom derivative at {node.source_line} mixes rows that its function keeps "
            "apart, so it can't run in blocks. Raise max_bytes, or leave the derivative to JAX."
        )
    return sliced


def _run_custom(node: Node, cut: Cut, operands: list[Any], rows: jax.Array) -> list[Any]:
    operand_cuts, result_cuts = _cuts(node, cut), [cut] * len(node.results)
    assert operand_cuts is not None
    avals = [x.aval for x in node.operands]

    def original(primals: Sequence[Any], moving: list[int]) -> Callable:
        def call(*chosen: Any) -> list[Any]:
            replaced = dict(zip(moving, chosen))
            return jaxprs.bind(node.equation, [replaced.get(i, x) for i, x in enumerate(primals)])

        return call

    def primal(rows: jax.Array, *operands: Any) -> list[Any]:
        return _functions(node, cut)[0](operands, rows)

    def jvp(primals: tuple, tangents: tuple) -> tuple[list[Any], list[Any]]:
        moving = [i for i, x in enumerate(tangents[1:]) if not isinstance(x, SymbolicZero)]

        def rule(*inputs: Any) -> Any:
            chosen = [inputs[i] for i in moving]
            return jax.jvp(
                original(inputs[: len(avals)], moving), chosen, list(inputs[len(avals) :])
            )

        types = [*avals, *(avals[i].to_tangent_aval() for i in moving)]
        given = [*operand_cuts, *(operand_cuts[i] for i in moving)]
        sliced = _sliced_rule(node, rule, types, given, [*result_cuts, *result_cuts])
        both = sliced([*primals[1:], *(tangents[1 + i] for i in moving)], primals[0])
        return both[: len(result_cuts)], both[len(result_cuts) :]

    def forward(*primals: Any) -> tuple[list[Any], tuple]:
        values = [x.value for x in primals]
        # The keys of a dictionary are static, so they can tell the backward rule what moves.
        return primal(*values), (
            values,
            {i: None for i, x in enumerate(primals[1:]) if x.perturbed},
        )

    def backward(saved: tuple, cotangents: list[Any]) -> tuple:
        (rows, *primals), moving = saved[0], sorted(saved[1])

        def rule(*inputs: Any) -> Any:
            _, pull_back = jax.vjp(
                original(inputs[: len(avals)], moving), *(inputs[i] for i in moving)
            )
            return pull_back(list(inputs[len(avals) :]))

        types = [*avals, *(x.aval.to_tangent_aval() for x in node.results)]
        given, wanted = [*operand_cuts, *result_cuts], [operand_cuts[i] for i in moving]
        cotangents = [
            jaxprs.zeros_like(x) if isinstance(x, SymbolicZero) else x for x in cotangents
        ]
        gradients = _sliced_rule(node, rule, types, given, wanted)([*primals, *cotangents], rows)
        by_index = dict(zip(moving, gradients))
        return None, *(by_index.get(index) for index in range(len(avals)))

    function: Any
    if node.name == "custom_jvp_call":
        function = jax.custom_jvp(primal)
        function.defjvp(jvp, symbolic_zeros=True)
    else:
        function = jax.custom_vjp(primal)
        function.defvjp(forward, backward, symbolic_zeros=True)
    return function(rows, *map(jax.numpy.asarray, operands))


# These rules slice whole programs by the table, and so join it here.
RULES.update(dict.fromkeys(jaxprs.CUSTOM_DERIVATIVES, Rule(_cuts, _run_custom)))
RULES["cond"] = Rule(_cuts, _run_branch)
