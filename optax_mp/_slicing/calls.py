"""Slicing a node that runs programs: a branch, a checkpoint, or a function with a derivative."""

from collections.abc import Sequence
from typing import Any

import jax

from optax_mp._programs import calls, jaxprs
from optax_mp._programs.graph import Call, Node
from optax_mp._slicing.cuts import Cut
from optax_mp._slicing.derivatives import InBlocks
from optax_mp._slicing.piece import Slice
from optax_mp._slicing.programs import Sliced
from optax_mp._slicing.rules import RULES, Cuts, SlicingRule


def _functions(node: Node, cut: Cut) -> list[Sliced]:
    programs = jaxprs.inner_programs(node.equation)
    graphs = (Call(x, None, node.caller.site, jaxprs.program_outside_kernels) for x in programs)
    return [Sliced(call, [Slice(x, cut) for x in call.outputs]) for call in graphs]


def _program_cuts(node: Node, cut: Cut) -> Cuts | None:
    length = node.results[0].shape[cut.axis : cut.axis + 1]
    if any(x.shape[cut.axis : cut.axis + 1] != length for x in node.results):
        return None
    functions, found = _functions(node, cut), dict[int, Cut | None]()
    for function in functions:
        for position, x in function.input_cuts.items():
            found[position] = x if found.get(position, x) == x else None
    first = int(node.name == "cond")  # its index comes before the branches' inputs
    cuts = [found.get(position - first) for position in range(len(node.operands))]
    return cuts if all(x.accepts(cuts[first:]) for x in functions) else None


def _cuts(node: Node, cut: Cut) -> Cuts | None:
    """The operands' cuts, remembered: this is asked many times for each node, and takes a search or
    a trace.
    """
    if cut not in node.notes:
        cuts = _program_cuts(node, cut)
        if (
            cuts
            and node.name in jaxprs.CUSTOM_DERIVATIVES
            and not _rules(node, cut, cuts).is_sound()
        ):
            cuts = None
        node.notes[cut] = cuts
    return node.notes[cut]


def _rules(node: Node, cut: Cut, cuts: Sequence[Cut | None]) -> InBlocks:
    return InBlocks(node, cut, cuts, _functions(node, cut)[0])


def _run_branch(node: Node, cut: Cut, operands: list[Any], rows: jax.Array) -> list[Any]:
    (index, *inputs), (_, *cuts) = operands, node.notes[cut]
    branches = [
        jax.make_jaxpr(lambda inputs, rows, fn=fn: fn(inputs, cuts, rows))(inputs, rows)
        for fn in _functions(node, cut)
    ]
    return jaxprs.with_programs(node.equation, [index, *inputs, rows], branches)


def _run_checkpoint(node: Node, cut: Cut, operands: list[Any], rows: jax.Array) -> list[Any]:
    """Runs a checkpoint's body as it is, since the whole block is computed again for its derivative
    anyway.
    """
    return _functions(node, cut)[0](operands, node.notes[cut], rows)


def _run_custom(node: Node, cut: Cut, operands: list[Any], rows: jax.Array) -> list[Any]:
    rules = _rules(node, cut, node.notes[cut])
    return calls.with_derivatives(node.equation, rules, [*operands, rows])


# These rules slice whole programs by the table, and so join it here.
_CUSTOM = "call_jaxpr num_consts symbolic_zeros"
RULES["custom_jvp_call"] = SlicingRule(_cuts, f"{_CUSTOM} jvp_jaxpr_fun", _run_custom)
RULES["custom_vjp_call"] = SlicingRule(
    _cuts, f"{_CUSTOM} fwd_jaxpr_thunk bwd out_trees", _run_custom
)
RULES["cond"] = SlicingRule(_cuts, "branches branches_platforms", _run_branch)
RULES["remat2"] = SlicingRule(_cuts, "jaxpr prevent_cse differentiated policy", _run_checkpoint)
