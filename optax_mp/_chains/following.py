"""Our optimizers skip a step when a bare `dynamic_loss_scale` before them overflows."""

from typing import Any

import jax.numpy as jnp
import optax

from optax_mp._chains import probe
from optax_mp._core import enclosing, search
from optax_mp._core.trees import PyTree, replace
from optax_mp._core.updates import as_updates, select, trainable, upcast_leaves


def skipping(
    inner: optax.GradientTransformationExtraArgs, *, is_whole: bool = True
) -> optax.GradientTransformationExtraArgs:
    """`inner`, which in such a step keeps its state and gives no update. It adds no state.

    One that isn't a whole optimizer has optax's links after it, which still run.
    """

    def update(grads: PyTree, state: PyTree, params: PyTree = None, **extra: Any) -> Any:
        if probe.is_probing.value:
            leaves = probe.marked(upcast_leaves(grads), probe.SKIPPED if is_whole else "")
            return as_updates(grads, leaves, params), state
        own = next((record for _, record in search.walk(state)), None)
        if not enclosing.bare_scalers(enclosing.whole_state(own)):
            return enclosing.sealed(inner.update, grads, state, params, **extra)
        # A chain of a direction, a decay and a rate has the very state of a whole optimizer.
        probe.check(own, always=not is_whole)
        run = ~jnp.asarray(enclosing.scaler_overflowed(own))
        zeroed = {path: select(run, x, 0) for path, x in trainable(grads).items()}
        updates, new = enclosing.sealed(
            inner.update, replace(grads, zeroed), state, params, **extra
        )
        steps = {path: select(run, x, -0.0) for path, x in trainable(updates).items()}
        return replace(updates, steps), select(run, new, state)

    return optax.GradientTransformationExtraArgs(inner.init, update)
