"""Gradient clipping to a fixed limit.

A clipper is a rule `(gradients, params, global norm) -> Clipped` given to `clipper`.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from optax_mp._chains import following
from optax_mp._chains.protocol import Norms, Result, Step
from optax_mp._core import checks
from optax_mp._core.checks import Number
from optax_mp._core.dtypes import multiply, upcast
from optax_mp._core.sharding import varying_like
from optax_mp._core.state_arrays import Kind
from optax_mp._core.trees import Leaves, PyTree
from optax_mp._core.updates import as_updates, select, trainable
from optax_mp._numerics.norms import Norm, axis_norms, global_norm, leaf_norms
from optax_mp._numerics.packing import unstack


class Clipped(NamedTuple):
    grads: Leaves
    changed: jax.Array
    factors: Mapping[str, Any] = {}  # for `_shrink`, of the leaves that were scaled as a whole


Rule = Callable[[Leaves, PyTree, Norm], Clipped]


class ClipState(NamedTuple):
    """What a clipper saw and did on its last call, and how often it has clipped."""

    input_norm: jax.Array
    clipped: jax.Array
    clipped_total: jax.Array

    def kind(self) -> Kind:
        return Kind.CLIPPER


def record_clip(state: ClipState, norm: Norm, changed: jax.Array) -> ClipState:
    changed &= jnp.isfinite(norm.root)
    total = jnp.where(changed, optax.safe_increment(state.clipped_total), state.clipped_total)
    return ClipState(norm.value.astype(jnp.float32), changed, total)


def norm_of(step: Step) -> Norm:
    """The global norm. It takes no pass over the gradients if the wrapper has measured them."""
    measured = step.norms.total
    return global_norm(list(trainable(step.grads).values())) if measured is None else measured


def result_of(step: Step, clipped: Clipped, new_state: Any) -> Result:
    """A clipper's result.

    The rows' norms are scaled with their leaves, which spares factored moments a pass.
    """
    known = (x for x in step.norms.rows.items() if x[0] in clipped.factors)
    rows = {path: _shrink(x, *clipped.factors[path]) for path, x in known}
    updates = as_updates(step.grads, clipped.grads, step.params)
    return Result(updates, select(step.counts, new_state, step.state), Norms(rows=rows))


def clipper(rule: Rule) -> optax.GradientTransformationExtraArgs:
    def init(params: PyTree) -> ClipState:
        zeros = (jnp.zeros((), dtype) for dtype in (jnp.float32, bool, jnp.int32))
        return varying_like(ClipState(*zeros), trainable(params))

    def update(step: Step) -> Result:
        if step.state is None:  # optax's clippers accept that
            step = step._replace(state=init(step.grads))
        checks.state_type("A clipper", step.state, ClipState)
        norm = norm_of(step)
        clipped = rule(trainable(step.grads), step.params, norm)
        return result_of(step, clipped, record_clip(step.state, norm, clipped.changed))

    return following.clipper(init, update)


@jax.jit
def _factors(norm: Norm, limit: Number) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Two factors that bring `norm` down to `limit`, and where they are not both one.

    `limit / norm` as one factor can underflow although the clipped gradient doesn't.
    """
    limit = jnp.asarray(limit, norm.root.dtype)
    over = (norm.value > limit) & jnp.isfinite(norm.root)
    cap = 2.0 ** (jnp.finfo(limit.dtype).maxexp - 28)
    huge = over & (norm.value > cap)
    first = 1 / jnp.where(huge, cap, jnp.where(over, norm.value, 1))
    rest = jnp.where(huge, cap / norm.scale, 1) / jnp.where(huge, norm.root, 1)
    return first, jnp.where(over, limit, 1) * rest, over


@jax.jit
def _shrink(grad: jax.Array, first: jax.Array, second: jax.Array) -> jax.Array:
    return multiply(multiply(upcast(grad), first), second)


def _scaled(grads: Leaves, factors: Mapping[str, Any], changed: jax.Array) -> Clipped:
    return Clipped(
        {path: _shrink(x, *factors[path]) for path, x in grads.items()}, changed, factors
    )


def limit_globally(grads: Leaves, norm: Norm, limit: Number) -> Clipped:
    *factors, over = _factors(norm, limit)
    return _scaled(grads, dict.fromkeys(grads, factors), over)


def _limit_each(grads: Leaves, limits: Number) -> Clipped:
    first, second, over = _factors(leaf_norms(list(grads.values())), limits)
    return _scaled(grads, dict(zip(grads, zip(unstack(first), unstack(second)))), over.any())


def _any(flags: list[jax.Array]) -> jax.Array:
    return jnp.array([flag.any() for flag in flags], bool).any()


def clip_by_global_norm(max_norm: Number) -> optax.GradientTransformationExtraArgs:
    """Scales the gradient down so that its L2 norm over all leaves is at most `max_norm`.

    The norm is taken without overflow or underflow. A gradient with an inf or a NaN passes
    unchanged.

    Args:
        max_norm: The limit. Inside `mixed_precision` it applies to unscaled gradients.

    Returns:
        An optax gradient transformation, whose state is a `ClipState`. Its updates are in float32.

    References:
        Pascanu et al., On the difficulty of training RNNs, 2013: <https://arxiv.org/abs/1211.5063>

    Examples:
        >>> tx, grads = omp.clip_by_global_norm(1.0), jnp.array([300, 400], jnp.float16)
        >>> print(tx.update(grads, tx.init(grads))[0].round(3))
        [0.6 0.8]
    """
    limit = checks.non_negative("max_norm", max_norm)
    return clipper(lambda grads, params, norm: limit_globally(grads, norm, limit))


def clip_by_leaf_norm(max_norm: Number) -> optax.GradientTransformationExtraArgs:
    """Scales each leaf down so that its own L2 norm is at most `max_norm`.

    Args:
        max_norm: The limit for each leaf.

    Returns:
        An optax gradient transformation, whose state is a `ClipState`. Its updates are in float32.

    References:
        Pascanu et al., On the difficulty of training RNNs, 2013: <https://arxiv.org/abs/1211.5063>

    Examples:
        >>> tx, grads = omp.clip_by_leaf_norm(1.0), [jnp.array([4.0]), jnp.array([0.5])]
        >>> print(*tx.update(grads, tx.init(grads))[0])
        [1.] [0.5]
    """
    limit = checks.non_negative("max_norm", max_norm)
    return clipper(lambda grads, params, norm: _limit_each(grads, limit))


def clip_by_value(max_value: Number) -> optax.GradientTransformationExtraArgs:
    """Clips each finite element to `[-max_value, max_value]`; complex ones in both parts.

    Args:
        max_value: The limit for each element.

    Returns:
        An optax gradient transformation, whose state is a `ClipState`. Its updates are in float32.

    Examples:
        >>> tx, grads = omp.clip_by_value(1.0), jnp.array([-3.0, 0.5, jnp.inf])
        >>> print(tx.update(grads, tx.init(grads))[0])
        [-1.   0.5  inf]
    """
    limit = checks.non_negative("max_value", max_value)

    def clip(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        if jnp.iscomplexobj(x):
            (real, real_over), (imag, imag_over) = clip(x.real), clip(x.imag)
            return lax.complex(real, imag), real_over | imag_over
        bound = jnp.asarray(limit, x.dtype)
        over = (jnp.abs(x) > bound) & jnp.isfinite(x)
        return jnp.where(over, jnp.where(x < 0, -bound, bound), x), over

    def rule(grads: Leaves, params: PyTree, norm: Norm) -> Clipped:
        results = {path: clip(upcast(x)) for path, x in grads.items()}
        changed = _any([over for _, over in results.values()])
        return Clipped({path: x for path, (x, _) in results.items()}, changed)

    return clipper(rule)


def clip_adaptive(
    factor: Number, eps: Number = 1e-3, *, unitwise: bool = False
) -> optax.GradientTransformationExtraArgs:
    """Adaptive gradient clipping: limits each leaf's norm to `factor * max(‖weights‖, eps)`.

    Args:
        factor: The largest ratio of the gradient's norm to the weights' norm.
        eps: The least norm that weights count as having, so that zero weights can train.
        unitwise: Limit each output unit, an index of the last axis, on its own.

    Returns:
        An optax gradient transformation, whose state is a `ClipState`. Its updates are in float32.
        It needs the parameters.

    References:
        Brock et al., High-Performance Image Recognition Without Normalization, 2021:
        <https://arxiv.org/abs/2102.06171>

    Examples:
        >>> tx, weights = omp.clip_adaptive(0.5), jnp.array([0.0, 2.0])
        >>> print(tx.update(jnp.array([8.0, 0.0]), tx.init(weights), weights)[0])
        [1. 0.]
    """
    factor, eps = checks.non_negative("factor", factor), checks.non_negative("eps", eps)

    def limits(norms: Norm) -> jax.Array:
        return multiply(jnp.maximum(norms.value, jnp.asarray(eps, norms.root.dtype)), factor)

    def rule(grads: Leaves, params: PyTree, norm: Norm) -> Clipped:
        weights = trainable(checks.required_params("clip_adaptive", params))
        checks.gradients_fit(grads, weights)
        if not unitwise:
            return _limit_each(grads, limits(leaf_norms([weights[path] for path in grads])))
        clipped, flags = {}, []
        for path, x in grads.items():
            axes = tuple(range(x.ndim - 1))
            *factors, over = _factors(axis_norms(x, axes), limits(axis_norms(weights[path], axes)))
            clipped[path] = _shrink(x, *factors)
            flags.append(over)
        return Clipped(clipped, _any(flags))

    return clipper(rule)
