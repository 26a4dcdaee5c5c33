"""How a master wrapper runs the optimizer inside it.

The wrapper knows two things that save this package's transformations a pass over memory: the norms
that it has measured, and whether the step counts. optax's `update` has no place for them, as some
transformations refuse extra arguments, and any may change the gradients on their way. So each of
ours is a function from a `Step` to a `Result`, and `run` takes a step through optax's combinators
to them. For `chain(clip_by_global_norm(1), optax.scale(2), adamw(...))` it does this:

    the clipper    gets the wrapper's norms, and returns those of the rows that it has scaled
    optax.scale    is called as usual; the norms are dropped, and its state is selected here
    adamw          gets no norms, and selects its own state by `counts`
"""

import collections
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_mp._chains import combinators
from optax_mp._chains.combinators import Combinator
from optax_mp._core.chain_states import INJECTED
from optax_mp._core.sharding import placed_like
from optax_mp._core.trees import PyTree, by_path
from optax_mp._core.updates import select
from optax_mp._numerics.norms import Norm


class Norms(NamedTuple):
    """What has been measured of some gradients."""

    total: Norm | None = None
    rows: Mapping[str, jax.Array] = {}  # along the last axis, for some of the paths


class Step(NamedTuple):
    """The arguments of `update`, and what the caller knows beside them.

    Attributes:
        counts: Where it is false, the new state must be the old one, bit for bit, and the caller
            drops the updates. None stands for true. The transformation selects, and not the caller,
            as a TPU writes several outputs in one pass only if each follows from the one before.
        key: Seeds this step's rounding of the weights, if that is stochastic. Moments that are
            rounded under the same key share its hash.
    """

    grads: PyTree
    state: PyTree
    params: PyTree
    extra: dict[str, Any]
    counts: jax.Array | None = None
    norms: Norms = Norms()
    key: jax.Array | None = None


class Result(NamedTuple):
    updates: PyTree
    state: PyTree
    norms: Norms = Norms()  # of the updates


StepFn = Callable[[Step], Result]


@dataclasses.dataclass(frozen=True, eq=False)
class Update:
    """The `update` of one of our transformations.

    Attributes:
        step: What `run` calls.
        unwrapped: What optax or the user calls, with `step` for its first argument. It has to find
            out for itself whether the step counts.
    """

    step: StepFn
    unwrapped: Callable[[StepFn, Step], Result]

    def __call__(
        self, grads: PyTree, state: PyTree, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, PyTree]:
        return self.unwrapped(self.step, Step(grads, state, params, extra))[:2]


def typed_like(new: Any, old: Any) -> Any:
    """`new` with the type of `old`, so that a state is the same after every step."""
    if not isinstance(old, jax.Array) or jnp.issubdtype(old.dtype, jax.dtypes.extended):
        return new
    same = isinstance(new, jax.Array) and new.dtype == old.dtype
    return placed_like(new if same else jnp.asarray(new, old.dtype), old)


def _selected(counts: jax.Array | None, new: PyTree, old: PyTree) -> PyTree:
    return new if counts is None else select(counts, jax.tree.map(typed_like, new, old), old)


def _still_true(step: Step, updates: PyTree) -> Norms:
    """The norms of those gradients that a transformation has returned untouched."""
    before, after = by_path(step.grads), by_path(updates)
    untouched = {path for path, x in after.items() if x is before.get(path)}
    total = step.norms.total if untouched == before.keys() == after.keys() else None
    return Norms(total, {path: x for path, x in step.norms.rows.items() if path in untouched})


def run_opaque(update: Callable, step: Step) -> Result:
    """Runs an `update` that can't be opened.

    Its caller skips for it, so `enclosing` looks no further up than this frame.
    """
    updates, state = update(step.grads, step.state, step.params, **step.extra)
    return Result(updates, _selected(step.counts, state, step.state), _still_true(step, updates))


def _run_in_order(updates: dict[Any, Callable], step: Step) -> Result:
    if len(updates) != len(step.state):
        raise ValueError(
            f"The chain has {len(updates)} transformations, but its state has {len(step.state)}. "
            "Pass what this optimizer's init returned."
        )
    grads, norms, states = step.grads, step.norms, collections.OrderedDict()
    for key, update in updates.items():
        own = step._replace(grads=grads, state=step.state[key], norms=norms)
        grads, states[key], norms = run(update, own)
    return Result(grads, states if isinstance(step.state, Mapping) else (*states.values(),), norms)


def _run_around(update: Callable, step: Step) -> Result:
    """Runs a combinator through optax itself, around transformations that come back to `run`."""
    inner_rows: dict[str, jax.Array] = {}

    def returning_here(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
        def inner(grads: PyTree, state: PyTree, params: PyTree, **extra: Any) -> Any:
            norms = _still_true(step, grads)  # a group gets only some of the gradients
            update = optax.with_extra_args_support(tx).update
            result = run(update, Step(grads, state, params, extra, step.counts, norms, step.key))
            inner_rows.update(result.norms.rows)
            return result.updates, result.state

        return optax.GradientTransformationExtraArgs(tx.init, inner)

    around = combinators.with_inner(update, returning_here)
    if around is None:
        return run_opaque(update, step)
    updates, state, norms = run_opaque(around, step._replace(counts=None))
    if isinstance(state, INJECTED):  # the only one of them with a state of its own
        new, old = (x._replace(inner_state=None) for x in (state, step.state))
        state = _selected(step.counts, new, old)._replace(inner_state=state.inner_state)
    return Result(updates, state, norms._replace(rows={**norms.rows, **inner_rows}))


def run(update: Callable, step: Step) -> Result:
    """One step of any transformation that takes extra arguments."""
    if isinstance(update, Update):
        return update.step(step)
    combinator = Combinator.of(update)
    if (updates := combinator.in_order()) is not None:
        return _run_in_order(updates, step)
    return _run_around(update, step)
