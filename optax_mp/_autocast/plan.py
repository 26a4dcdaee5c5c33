"""The pass that decides everything before a program runs again.

A plan is hashable, and two calls of one program that are treated alike have equal plans. So a
layer that is called forty times is rewritten once.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from optax_mp._autocast import graph, preserved, rules
from optax_mp._autocast.graph import Call, Matmul, Names, Origin, Site, Value
from optax_mp._autocast.rules import Policy, Rule
from optax_mp._core import jaxprs
from optax_mp._core.jaxprs import Atom, Program
from optax_mp._core.warn import warn


class Decision(NamedTuple):
    rule: Rule
    is_marked: bool  # by an inner autocast, whose decision is respected
    # If the policy is `named`: the matmul's own, or in a handwritten derivative its function's.
    names: tuple[Names, ...] = ()


class Surroundings(NamedTuple):
    """What the rules of a custom derivative need to know, as they are traced and planned later."""

    policy: Policy
    scopes: tuple[str, ...]
    operands: tuple[Origin, ...]
    chosen: tuple[bool, ...]  # for each result, whether it lies before a choice
    # A handwritten derivative has other lines and shapes than its function. If the function runs
    # in one way throughout, in float32 or as written, this is the rule for all of the derivative.
    inherited: Rule | None
    names: tuple[Names, ...]  # of the function's lowered matmuls, if the policy is `named`


class Inner(NamedTuple):
    """For an equation that runs programs."""

    plans: tuple["Plan", ...]
    surroundings: Surroundings | None = None
    recomputes: bool = False  # for a scan, whether its body goes under a checkpoint


class Plan(NamedTuple):
    """For one call of a program. An equation with no step runs as it was traced."""

    steps: tuple[tuple[int, Decision | Inner], ...]  # by the equations' positions
    held: tuple[tuple[Atom, np.dtype], ...]  # the variables that `preserve_dtypes` keeps in 16 bits


def _can_recompute(body: Call) -> bool:
    """Not with effects or the user's own checkpoint, nor where a matmul would run twice."""
    equations = jaxprs.equations(body.program)
    for position, calls in body.inner.items():
        kind = jaxprs.call_kind(equations[position])
        saves_nothing = kind in (None, "while") and any(call.matmuls for call in calls)
        if kind == "checkpoint" or saves_nothing or not all(map(_can_recompute, calls)):
            return False
    return not jaxprs.has_effects(body.program)


@dataclasses.dataclass
class _Planner:
    policy: Policy
    decided: dict[Matmul, Rule]
    chosen: set[Value]
    held: dict[Value, np.dtype]
    of_function: tuple[Names, ...] = ()  # in the rule of a custom derivative

    def _names(self, matmul: Matmul) -> tuple[Names, ...]:
        if not self.policy.named or self.decided[matmul] not in rules.LOWERED:
            return ()
        own = matmul.names()
        return (own,) if own in self.of_function or not self.of_function else self.of_function

    def plan(self, call: Call) -> Plan:
        steps: dict[int, Decision | Inner] = {
            position: Decision(self.decided[matmul], bool(matmul.marks), self._names(matmul))
            for position, matmul in call.own_matmuls.items()
        }
        equations = jaxprs.equations(call.program)
        for position, calls in call.inner.items():
            if step := self._step(equations[position], calls):
                steps[position] = step
        held = [(var, self.held[x]) for var, x in call.values.items() if x in self.held]
        return Plan(tuple(steps.items()), tuple(held))

    def _step(self, equation: jaxprs.Equation, calls: list[Call]) -> Decision | Inner | None:
        kind = jaxprs.call_kind(equation)
        has_matmuls = any(call.matmuls for call in calls)
        if kind is None:
            if has_matmuls and jaxprs.is_upgraded(equation):
                warn(
                    f"autocast can't enter the call at {jaxprs.source_line(equation)}, so its "
                    "matmuls stay in float32. Turn off jax_custom_vjp3, jax_custom_jvp3 and "
                    "jax_remat3, or put autocast inside that call."
                )
            return Decision(Rule.NOT_ENTERED, is_marked=False) if has_matmuls else None
        if kind == "scan" and self.policy.recompute and has_matmuls and _can_recompute(calls[0]):
            # The checkpoint's policy reaches the scans inside, but not through another checkpoint.
            inside = dataclasses.replace(self, policy=self.policy._replace(recompute=False))
            return Inner((inside.plan(calls[0]),), recomputes=True)
        plans = tuple(map(self.plan, calls))
        matters = any(plan.steps or plan.held for plan in plans)
        # A rule that closes over a traced value must be run by us, even if it has no matmuls.
        if kind == "custom_vjp" or (
            kind == "custom_jvp" and (matters or jaxprs.closes_over_arrays(equation))
        ):
            return Inner(plans, self._surroundings(calls[0]))
        return Inner(plans) if matters else None

    def _surroundings(self, call: Call) -> Surroundings:
        own_rules = [self.decided[matmul] for matmul in call.matmuls]
        changed = [rule for rule in own_rules if rule not in rules.UNCHANGED]
        inherited = None
        if not changed:
            inherited = Rule.AS_WRITTEN
        elif rules.IN_FLOAT32.issuperset(changed):
            inherited = changed[0]
        scopes, origins = call.site.scopes, [x.origin for x in call.inputs]
        if self.policy.keep.is_empty and self.policy.lower.is_empty and not self.policy.named:
            # No pattern reads the names, and they would make the plans of like layers differ.
            scopes = tuple(x for x in scopes if x == rules.KEPT_SCOPE or x.startswith(graph.MARK))
            origins = [Origin(x.depends_on_arguments) for x in origins]
        chosen = tuple(x in self.chosen for x in call.outputs)
        names = tuple(x for matmul in call.matmuls for x in self._names(matmul))
        return Surroundings(self.policy, scopes, tuple(origins), chosen, inherited, names)


def for_function(call: Call, arguments: Sequence[Any], policy: Policy) -> Plan:
    """The plan for the user's function, which was called with `arguments`."""
    policy.keep.warn_if_unmatched(call.matmuls)
    policy.lower.warn_if_unmatched(call.matmuls)
    chosen = rules.before_a_choice(call.compared)
    held = preserved.held_in_16_bits(call, arguments) if policy.preserve_dtypes else {}
    return _Planner(policy, rules.decide(call.matmuls, chosen, policy), chosen, held).plan(call)


def for_rule(program: Program, surroundings: Surroundings) -> tuple[Plan, tuple[Origin, ...]]:
    """The plan for a custom derivative's rule, and the origins of the rule's results.

    The rule's first inputs and results are those that `surroundings` describes.
    """
    others = len(jaxprs.bare(program).invars) - len(surroundings.operands)
    inputs = [Value(x) for x in (*surroundings.operands, *[graph.COMPUTED] * others)]
    call = Call(program, inputs, Site(surroundings.scopes))
    results = [x for x, is_chosen in zip(call.outputs, surroundings.chosen) if is_chosen]
    chosen = rules.before_a_choice(call.compared + results)
    decided = rules.decide(call.matmuls, chosen, surroundings.policy)
    if surroundings.inherited:
        decided |= {x: surroundings.inherited for x in decided if decided[x] not in rules.UNCHANGED}
    plan = _Planner(surroundings.policy, decided, chosen, {}, surroundings.names).plan(call)
    return plan, tuple(x.origin for x in call.outputs)
