"""A custom derivative on a block of rows, and the proof that it may run so.

A rule is a program of its own. It must keep the rows apart, as its function does. A backward rule
must also be linear in its cotangents: a row may get those in several parts, or not at all.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from optax_mp._core.dtypes import is_floating
from optax_mp._programs import calls, constants, jaxprs, linearity
from optax_mp._programs.calls import Moving
from optax_mp._programs.graph import Call, Node, Site
from optax_mp._slicing.cuts import Cut
from optax_mp._slicing.piece import Slice
from optax_mp._slicing.programs import Sliced

# A rule often calls its own function. That call's rule is proved when it is needed, if ever.
_IN_A_RULE = Site(scopes=("a custom derivative's rule",))


class _DerivativeProgram(NamedTuple):
    """A traced rule. Its inputs are the operands, and then the tangents or the cotangents."""

    results: Sliced
    derivatives: Sliced
    given: list[Cut | None]


class InBlocks(NamedTuple):
    """The `calls.Derivatives` of a node, whose operands are followed by the block's rows."""

    node: Node
    cut: Cut
    operand_cuts: Sequence[Cut | None]
    function: Sliced

    def _graph(self, moving: Moving) -> Call:
        node, equation = self.node, self.node.equation

        def forward_mode(primals: list, tangents: list) -> Any:
            return calls.own_jvp(equation, moving, primals, tangents)

        def reverse_mode(primals: list, cotangents: list) -> Any:
            results, pull_back = calls.own_vjp(equation, moving, primals)
            return results, pull_back(cotangents)

        if moving not in node.notes:
            is_jvp = node.kind == "custom_jvp"
            varied = [node.operands[index] for index in moving] if is_jvp else node.results
            types = [x.aval for x in node.operands], [x.aval.to_tangent_aval() for x in varied]
            with jaxprs.on_its_mesh(equation):
                program = jax.make_jaxpr(forward_mode if is_jvp else reverse_mode)(*types)
            node.notes[moving] = Call(program, None, _IN_A_RULE, jaxprs.program_outside_kernels)
        return node.notes[moving]

    def _rule(self, moving: Moving) -> _DerivativeProgram | None:
        call, count = self._graph(moving), len(self.node.results)
        of_results, of_moving = [self.cut] * count, [self.operand_cuts[index] for index in moving]
        results, derivatives = call.outputs[:count], call.outputs[count:]
        varied, wanted = of_moving, of_results
        if self.node.kind == "custom_vjp":
            varied, wanted = of_results, of_moving  # type: ignore[assignment]
            cotangents = call.inputs[len(self.operand_cuts) :]
            # The gradient of what all blocks read would be a sum over the rows.
            summed = [x for x, cut in zip(derivatives, wanted) if cut is None]
            is_linear = linearity.is_linear(call, cotangents, derivatives)
            if not (is_linear and all(map(constants.is_zero, summed))):
                return None
        rule = _DerivativeProgram(
            Sliced(call, list(map(Slice, results, of_results))),
            Sliced(call, list(map(Slice, derivatives, wanted))),
            [*self.operand_cuts, *varied],
        )
        return rule if all(x.accepts(rule.given) for x in rule[:2]) else None

    def is_sound(self) -> bool:
        """Whether the node may run on blocks, under a derivative by any of its operands."""
        if self.node.caller.site.scopes[:1] == _IN_A_RULE.scopes:
            return True
        first = jaxprs.closed_over(self.node.equation)
        moving = tuple(
            index
            for index, x in enumerate(self.node.operands)
            if index >= first and is_floating(x.dtype) and x.constant is None
        )
        try:
            return not moving or self._rule(moving) is not None
        except Exception:  # it is the user's code, which may refuse an operand or any derivative
            return False

    def _proved(self, moving: Moving) -> _DerivativeProgram:
        if (rule := self._rule(moving)) is None:
            raise TypeError(
                f"A higher derivative of the function at {self.node.source_line} can't run in "
                "blocks, as its rule mixes rows. Take that derivative without blockwise."
            )
        return rule

    def primal(self, *operands: Any) -> list[Any]:
        return self.function(operands[:-1], self.operand_cuts, operands[-1])

    def jvp(self, moving: Moving, primals: Sequence, tangents: Sequence) -> tuple[Any, Any]:
        rule, inputs = self._proved(moving), [*primals[:-1], *tangents]
        return tuple(x(inputs, rule.given, primals[-1]) for x in rule[:2])  # type: ignore[return-value]

    def forward(self, moving: Moving, primals: Sequence) -> tuple[Any, Any, Any]:
        rule = self._proved(moving)
        return rule.results(primals[:-1], rule.given, primals[-1]), primals, None

    def backward(self, moving: Moving, saved: Any, note: Any, cotangents: list) -> Sequence:
        rule = self._proved(moving)
        return rule.derivatives([*saved[:-1], *cotangents], rule.given, saved[-1])
