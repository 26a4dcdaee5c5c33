"""A backward `scan` again, with the work on its gradients inside."""

import collections
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optax_mp._core import jaxprs
from optax_mp._in_backward.layers import LEAST_SIZE, Analysis
from optax_mp._slicing import rules
from optax_mp._slicing.cuts import Cut
from optax_mp._slicing.dag import Node, Var
from optax_mp._slicing.piece import Piece, Slice, Step

_COSTLY = {"dot_general", "scan", "gather", "sort", "reduce", "reduce_sum", "reduce_max"}


class Pass:
    """One run of a backward scan. It is a task of `dag.Run`.

    Args:
        stacks: The layered values that it writes out whole.
        reductions: The reductions over the layers that it takes.
        is_first: Whether it also gives the scan's other results.
    """

    after = None

    def __init__(
        self,
        analysis: Analysis,
        scan: Node,
        stacks: list[Var],
        reductions: list[Step],
        is_first: bool,
    ) -> None:
        self._analysis, self._scan, self._stacks, self._reductions = (
            analysis,
            scan,
            stacks,
            reductions,
        )
        self._outputs = set(analysis.dag.outputs)
        self._own = [x for x in scan.results if is_first and x not in analysis.layered]
        self._steps = {
            x: Step(x.node, analysis.layered[x].cut)
            for x in stacks
            if x.node and x.node is not scan
        }
        self._piece = Piece([*self._steps.values(), *reductions], self._computes)
        self._reads = [x for x in self._piece.reads if not analysis.is_layered(x, scan)]
        self._overwritten = self._pair_with_inputs()
        self.operands = list(dict.fromkeys([*scan.operands, *(x.var for x in self._reads)]))
        self.results = [*self._own, *stacks, *(x for step in reductions for x in step.node.results)]

    def _computes(self, piece: Slice) -> bool:
        """Beside the gradients' own, the cheap work on whole arrays, such as upcasting a weight."""
        var, step = piece.var, piece.step()
        if var in self._analysis.layered:
            return var.node is not self._scan and self._analysis.is_layered(piece, self._scan)
        if var.size < LEAST_SIZE or var in self._outputs or step.node.name in _COSTLY:
            return False
        operands = step.operands()
        return operands is not None and not any(x.var in self._analysis.layered for x in operands)

    def _pair_with_inputs(self) -> dict[Var, Var]:
        """For a new weight or moment, the old one, whose buffer it takes.

        Like JAX when it donates them, it pairs the arrays of one shape and dtype in their order.
        """
        read = (
            {x.var for x in self._reads if x.cut and x.cut == Cut.along(0, x.var.shape)}
            if self._stacks
            else ()
        )
        free = collections.defaultdict(list)
        for x in self._analysis.dag.inputs:
            if x in read:
                free[x.shape, x.aval.dtype].append(x)
        pairs = {}
        for x in dict.fromkeys(self._analysis.dag.outputs):
            is_by_layer = x in self._stacks and self._analysis.layered[x].cut == Cut.along(
                0, x.shape
            )
            if is_by_layer and (alike := free[x.shape, x.aval.dtype]):
                pairs[x] = alike.pop(0)
        return pairs

    def _layer(
        self, whole: dict[Var, Any], carry: list[Any], index: jax.Array
    ) -> tuple[list[Any], dict[Var, Any]]:
        """The scan's own body: its new carry, and its results for this layer."""
        constants, carries = jaxprs.scan_parts(self._scan.equation)
        operands = [whole[x] for x in self._scan.operands]
        rows = [
            lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False)
            for x in operands[constants + carries :]
        ]
        (body,) = jaxprs.inner_programs(self._scan.equation)
        results = jaxprs.evaluate(body, [*operands[:constants], *carry, *rows])
        stacked = zip(self._scan.results[carries:], results[carries:])
        return results[:carries], {var: jnp.expand_dims(x, 0) for var, x in stacked}

    def _body(self, given: dict[Var, Any], carried: tuple, index: jax.Array) -> tuple[tuple, tuple]:
        carry, buffers = carried
        # A layer must read its weight from the buffer that it writes, or the compiler copies that.
        whole = given | dict(zip(self._overwritten.values(), buffers))
        carry, layer = self._layer(whole, carry, index)
        read = {Slice(var, Cut.along(0, var.shape)): x for var, x in layer.items()}
        read |= {x: x.cut.row(whole[x.var], index) if x.cut else whole[x.var] for x in self._reads}
        results = self._piece.run(read, index[None])
        layer |= {
            var: results[step][step.node.results.index(var)] for var, step in self._steps.items()
        }
        buffers = [
            lax.dynamic_update_index_in_dim(
                buffer, layer[var], index, 0, allow_negative_indices=False
            )
            for var, buffer in zip(self._overwritten, buffers)
        ]
        return (carry, buffers), (
            [layer[x] for x in self._collected()],
            [results[x] for x in self._reductions],
        )

    def _collected(self) -> list[Var]:
        """What has no buffer to go into."""
        carries = self._scan.results[: jaxprs.scan_parts(self._scan.equation)[1]]
        return [
            x
            for x in (*self._own, *self._stacks)
            if x not in self._overwritten and x not in carries
        ]

    def run(self, operands: Sequence[Any]) -> list[Any]:
        given, scan = dict(zip(self.operands, operands)), self._scan
        constants, carries = jaxprs.scan_parts(scan.equation)
        start = (
            [given[x] for x in scan.operands[constants : constants + carries]],
            [given[x] for x in self._overwritten.values()],
        )
        with scan.in_its_place():
            (carry, buffers), (collected, partials) = lax.scan(
                lambda carried, index: self._body(given, carried, index),
                start,
                jnp.arange(scan.params["length"], dtype=jnp.int32),
                reverse=scan.params["reverse"],
            )
            made = dict(zip(scan.results, carry)) | dict(zip(self._overwritten, buffers))
            for var, blocks in zip(self._collected(), collected):
                axis = self._analysis.layered[var].cut.axis if var in self._analysis.layered else 0
                made[var] = jnp.moveaxis(blocks, 0, axis).reshape(var.shape)
        for step, parts in zip(self._reductions, partials):
            starts = [given[x] for x in step.node.operands if not x.shape]
            made |= zip(step.node.results, rules.finish(step.node, parts, starts))
        return [made[x] for x in self.results]


def passes(analysis: Analysis) -> list[Pass]:
    """For each scan, one for each level that has work. The step's own results wait for the last."""
    layered, outputs = analysis.layered, set(analysis.dag.outputs)
    stacks = [x for x in layered if x in analysis.read_whole or x in outputs]
    found = []
    for scan in dict.fromkeys(x.scan for x in layered.values()):
        own = [x for x in stacks if layered[x].scan is scan]
        reductions = {step: x.level for step, x in analysis.reductions.items() if x.scan is scan}
        first = max(analysis.stages[scan], 1)
        last = max([first, *reductions.values(), *(layered[x].level for x in own)])
        levels = {x: layered[x].level if x in analysis.read_whole else last for x in own}
        for level in sorted({first, *levels.values(), *reductions.values()}):
            written = [x for x in own if levels[x] == level]
            taken = [step for step in reductions if reductions[step] == level]
            found.append(Pass(analysis, scan, written, taken, level == first))
    return found
