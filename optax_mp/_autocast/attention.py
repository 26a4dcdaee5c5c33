"""Attentions under an autocast: the fused kernel, and the centring of keys.

Keys are centred before they are rounded, on those that every query sees.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from optax_mp._attention import frames, masks, recognition, terms
from optax_mp._attention.diagonals import Diagonals
from optax_mp._attention.frames import Frame
from optax_mp._attention.recognition import Scores
from optax_mp._attention.terms import Terms
from optax_mp._autocast import matmul_graph, uses
from optax_mp._autocast.matmul_graph import Matmul, MatmulGraph
from optax_mp._autocast.patterns import Patterns
from optax_mp._autocast.rules import Policy
from optax_mp._autocast.uses import Uses
from optax_mp._core.warn import warn
from optax_mp._fusion import rewrite, support
from optax_mp._programs import jaxprs, precision
from optax_mp._programs.graph import Call, Node
from optax_mp._programs.running import Task, rewritten
from optax_mp._programs.tracing import Traced

_LEAST_QUERIES = 16  # for fewer, the pass over the keys would cost more than the matmul


class Keys(NamedTuple):
    side: int  # which operand of the matmul they are
    axis: int  # the one that runs over the tokens


def _scores(matmul: Node, call: Call) -> Scores | None:
    scores = recognition.scores_of(matmul, call)
    if scores is None or matmul.params.get("out_sharding") is not None:
        return None
    sides = jaxprs.dimensions(matmul.equation)
    queries = sides.rows if scores.side else sides.columns
    return None if isinstance(queries, int) and queries < _LEAST_QUERIES else scores


def _treats_all_keys_alike(scores: Scores) -> bool:
    ops = scores.chain.ops
    beside = (x for node, own, _ in ops for place, x in enumerate(node.operands) if place != own)
    return not any(x.viewed().shape for x in beside)


def keys_to_centre(whole: MatmulGraph, found: Uses) -> dict[Matmul, Keys]:
    """The attentions with no mask and no bias, whose matmul can centre the keys by itself."""
    attentions = {x.result.node: x for x in whole.matmuls if uses.is_attention(x, found)}
    calls = [whole, *(x for node in whole.walk() for x in node.calls)] if attentions else []
    every = (_scores(x, call) for call in calls for x in call.nodes if x in attentions)
    plain = [x for x in every if x and _treats_all_keys_alike(x)]
    # Another softmax of the same scores may have a mask.
    ends = {x.chain.end.viewed() for x in plain}
    masked = uses.before(x for x in whole.compared() if x.viewed() not in ends) if plain else set()
    return {
        attentions[x.matmul]: Keys(x.side, x.axis_in_operand)
        for x in plain
        if x.matmul.results[0] not in masked
    }


def _run_centred(scores: Scores, frame: Frame, own: Terms, operands: list[Any]) -> list[Any]:
    """The scores of keys that have had their mean subtracted, which changes no softmax."""
    both, side = operands[:2], scores.side
    with jaxprs.on_its_mesh(scores.matmul.equation):
        beside = own.mask_inputs.smallest(operands[2:])
        keys = frame.taken([both[1 - side], both[side]])[1]
        centre = terms.centre(keys, frame, own.mask(beside), own.bias(beside))
        both[side] = frame.restored(keys - centre, 1)
    return scores.matmul.run(both)


def _masked(diagonals_of: Callable[[int, int], Diagonals], call: Call) -> list[Task]:
    tasks = []
    for scores in filter(None, (_scores(x, call) for x in call.nodes)):
        matmul, ops = scores.matmul, scores.chain.ops
        is_open = precision.has_open_precision(matmul.equation)
        is_open &= all(x.dtype == "float32" for x in matmul.operands)
        is_marked = {precision.BANDS_SCOPE, precision.KEPT_SCOPE}.intersection(matmul.site.scopes)
        if not is_open or is_marked or uses.is_a_layer(matmul) or _treats_all_keys_alike(scores):
            continue
        weights = recognition.softmax_of(scores, call)
        is_mixed = weights and recognition.reaches_a_matmul(weights.end, call)
        if (frame := frames.frame_of(scores) if is_mixed else None) is None:
            continue
        diagonals = diagonals_of(frame.queries.size, frame.keys.size)
        band = masks.band_of(ops, frame, diagonals)
        own = None if band.hides_some(frame) else terms.terms_of(ops, frame, band, diagonals)
        if isinstance(own, Terms):
            run = functools.partial(_run_centred, scores, frame, own)
            tasks.append(Task([*matmul.operands, *own.mask_inputs.leaves], matmul.results, run))
    return tasks


def with_masked_keys_centred(traced: Traced, call: MatmulGraph) -> Traced:
    """Centres the keys of masked attentions.

    A mask is mostly made after the scores, so this traces the program anew.
    """
    schedule = rewritten(call, functools.partial(_masked, functools.cache(Diagonals)))
    if schedule is None:
        return traced
    return traced._replace(program=jaxprs.traced_like(traced.program, schedule))


def fused(traced: Traced, policy: Policy) -> Traced:
    if (kernel := support.here(policy.kernel, traced.inputs)) is None:
        return traced
    patterns = [x for x in (policy.keep, policy.lower) if not x.is_empty]
    matmuls = matmul_graph.of_function(traced).matmuls if patterns else []
    if any(x.match_only_the_number(matmul) for x in patterns for matmul in matmuls):
        warn(
            "autocast fuses no attention, as keep= or lower= names a matmul by its number, which a "
            "kernel would change. Name it by a jax.named_scope instead."
        )
        return traced
    return traced._replace(program=rewrite.fused(traced.program, kernel))


def fused_but_kept(call: MatmulGraph, keep: Patterns) -> frozenset[str]:
    """The labels of the attentions that a kernel has taken in 16 bits, but that must be kept."""
    found = set()
    for node in (x for x in call.walk() if x.name == "name"):
        _, is_fused, label = node.params["name"].partition(precision.FUSED_NAME)
        stand_in = Matmul(node.results[0], node.site)
        if is_fused and (precision.KEPT_SCOPE in node.site.scopes or keep.match(stand_in)):
            found.add(label)
    return frozenset(found)
