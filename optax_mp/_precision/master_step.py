"""Running an optimizer on float32 masters of 16-bit weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_mp._core import checks, search
from optax_mp._core.platforms import branch
from optax_mp._core.sharding import placed_like
from optax_mp._core.trees import (
    Leaves,
    PyTree,
    as_updates,
    by_path,
    mirror,
    path_id,
    replace,
    trainable,
    wide_leaves,
    widen,
)
from optax_mp._formats import masters as formats
from optax_mp._numerics import rounding


class MasterState(NamedTuple):
    """The state of `fp32_master`, and the part of `mixed_precision`'s that a skip freezes."""

    masters: PyTree
    inner_state: PyTree
    rounding_count: jax.Array | None  # the steps taken, if weights are rounded stochastically


def _like(new: Any, old: Any) -> Any:
    """`new` with the type of `old`, so that a state is the same after every step."""
    if not isinstance(old, jax.Array) or jnp.issubdtype(old.dtype, jax.dtypes.extended):
        return new
    same = isinstance(new, jax.Array) and new.dtype == old.dtype
    return placed_like(new if same else jnp.asarray(new, old.dtype), old)


@jax.jit
def _move(weight: jax.Array, master: jax.Array, update: jax.Array, key: Any) -> jax.Array:
    """The new master or, given a key, its stochastic rounding."""
    master = master + placed_like(update.astype(master.dtype), master)
    if key is None:
        return master
    return rounding.stochastic(master, weight.dtype, rounding.noise_like(master, key))


@jax.jit
def _split(master: jax.Array, remainder: jax.Array, ran: Any) -> tuple[jax.Array, jax.Array]:
    weight, new_remainder = rounding.split(master)
    return weight, jnp.where(ran, new_remainder, remainder)


@jax.jit
def _difference(weight: jax.Array, target: jax.Array, ran: Any) -> jax.Array:
    """The float32 update that takes `weight` to `target`, rounded.

    Adding -0.0 changes no weight, whereas adding 0.0 would turn a -0.0 into 0.0.
    """
    rounded = widen(target) if formats.is_narrow(target) else rounding.nearest(target, weight.dtype)
    difference = -(widen(weight) - placed_like(rounded, weight))
    return jnp.where(ran & jnp.isfinite(widen(weight)), difference, -0.0)


class Masters(NamedTuple):
    """`inner` on the masters of the parameters: what the two wrappers share."""

    who: str
    inner: optax.GradientTransformationExtraArgs
    mode: str = "full"
    seed: Any = 0

    def _kept(self, weights: Leaves) -> dict[str, Any]:
        dtypes = {path: formats.kept_dtype(path, x, self.mode) for path, x in weights.items()}
        return {path: dtype for path, dtype in dtypes.items() if dtype is not None}

    def init(self, params: PyTree) -> MasterState:
        weights, wide = trainable(params), wide_leaves(params)
        kept = {
            path: jnp.zeros_like(weights[path], dtype)
            if dtype == jnp.int16
            else widen(weights[path])
            for path, dtype in self._kept(weights).items()
        }
        inner_state = self.inner.init(mirror(params, wide))
        if search.find(inner_state, MasterState):
            raise ValueError(
                f"The optimizer inside {self.who} already keeps masters, and would see float32 "
                "weights only. Use one wrapper: mixed_precision includes fp32_master."
            )
        count = jnp.zeros((), jnp.int32) if self.mode == "stochastic" else None
        return MasterState(mirror(params, kept), inner_state, count)

    def checked(self, grads: PyTree, state: MasterState, params: PyTree) -> Leaves:
        """The trainable gradients, once it is clear that the three arguments belong together."""
        checks.state_type(self.who, state, MasterState)
        weights, kept = trainable(checks.required_params(self.who, params)), by_path(state.masters)
        wanted = self._kept(weights)
        for path in kept.keys() & weights.keys():
            if not formats.is_narrow(weights[path]):
                raise ValueError(
                    f"The leaf {path!r} had 16 bits at init, but is now {weights[path].dtype}. "
                    "Apply updates with optax.apply_updates, which keeps the dtype; "
                    "eqx.apply_updates and a plain + do not."
                )
        if (state.rounding_count is None) == (self.mode == "stochastic") or any(
            kept[path].dtype != dtype for path, dtype in wanted.items() if path in kept
        ):
            raise ValueError(
                f"The state was not made with master={self.mode!r} and these dtypes. Move a run "
                "from one mode to another with optax_mp.carry_over."
            )
        narrow = {path: weights[path] for path in wanted}
        checks.same_leaves("the 16-bit parameters", narrow, "the state", kept, checks.OTHER_TREE)
        leaves = trainable(grads)
        checks.gradients_fit(leaves, weights)
        return leaves

    def update(
        self,
        inputs: Callable[[], tuple[Leaves, dict[str, Any]]],
        state: MasterState,
        params: PyTree,
        run: jax.Array | None = None,
    ) -> tuple[PyTree, MasterState]:
        """One step, or none where `run` is false.

        `inputs` gives the gradients and extra arguments for `inner`. It is called inside the
        branch, where XLA fuses the unscaling into the optimizer.
        """
        weights, kept = trainable(params), by_path(state.masters)
        full = {path: x for path, x in kept.items() if x.dtype == jnp.float32}

        def unmoved(path: str) -> jax.Array:
            weight = weights[path]
            if not formats.is_narrow(weight):
                return -jnp.zeros_like(weight)
            if path in full or path not in kept:
                return full.get(path, weight)
            return formats.read(weight, kept[path])

        def skip() -> tuple[Leaves, PyTree]:
            return {path: unmoved(path) for path in weights}, state.inner_state

        def step() -> tuple[Leaves, PyTree]:
            """Where each 16-bit leaf goes and each wider leaf's update, then the inner state."""
            grads, extra = inputs()
            masters = {path: formats.read(x, kept.get(path)) for path, x in weights.items()}
            grads = {path: placed_like(x, masters[path]) for path, x in grads.items()}
            updates, inner_state = self.inner.update(
                mirror(params, grads), state.inner_state, mirror(params, masters), **extra
            )
            updates, moved = trainable(updates), {}
            for path, weight in weights.items():
                if path not in updates:
                    moved[path] = unmoved(path)
                elif not formats.is_narrow(weight):
                    moved[path] = _like(updates[path], weight)
                else:
                    key = None if path in kept else rounding.salt(self.seed, count, path_id(path))
                    moved[path] = _move(weight, masters[path], updates[path], key)
                    if path in kept and path not in full:
                        moved[path] = formats.reachable(weight, moved[path])
            return moved, jax.tree.map(_like, inner_state, state.inner_state)

        # One cond around the whole step lets XLA update the state in place; `where` would not.
        count: Any = state.rounding_count
        moved, inner_state = step() if run is None else branch(run, step, skip)
        # Outside the cond, the differences fuse with apply_updates and never reach memory.
        updates, ran = dict(moved), np.bool_(True) if run is None else run
        for path, weight in weights.items():
            target = moved[path]
            if path in full:
                kept[path] = target
            elif path in kept:
                target, kept[path] = _split(target, kept[path], ran)
            if formats.is_narrow(weight):
                updates[path] = _difference(weight, target, ran)
        count = None if count is None else count + ran.astype(jnp.int32)
        state = MasterState(replace(state.masters, kept), inner_state, count)
        return as_updates(params, updates), state


def fp32_master(inner: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Runs `inner` on float32 masters of the 16-bit weights. It never skips a step.

    The updates are float32 differences, with which `optax.apply_updates` lands on the rounded
    masters. Make this the last link: a later one would change updates that the masters have
    already taken.

    Example:
        >>> tx, weights = omp.fp32_master(optax.sgd(2**-10)), jnp.ones(1, jnp.bfloat16)
        >>> updates, state = tx.update(weights, tx.init(weights), weights)
        >>> print(optax.apply_updates(weights, updates), state.masters)
        [1] [0.99902344]
    """
    masters = Masters("fp32_master", checks.transformation("inner", inner))

    def update(
        grads: PyTree, state: MasterState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, MasterState]:
        leaves = {path: widen(x) for path, x in masters.checked(grads, state, params).items()}
        return masters.update(lambda: (leaves, extra), state, params)

    return optax.GradientTransformationExtraArgs(masters.init, update)
