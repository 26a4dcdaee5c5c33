"""The mixed-precision step, assembled by hand from optax."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

GROWTH_INTERVAL = 2000
SKIPS = ("apply_if_finite", "where")


class State(NamedTuple):
    masters: Any
    inner: Any
    scale: jax.Array
    clean: jax.Array


class Assembly:
    """`inner` on hand-kept masters, with a dynamic loss scale and one of two ways to skip."""

    def __init__(self, inner: optax.GradientTransformation, skip: str) -> None:
        self.skip = skip
        self.tx = inner if skip == "where" else optax.apply_if_finite(inner, 10**9)

    def init(self, params: Any, scale: float) -> State:
        masters = optax.tree.cast(params, jnp.float32)
        return State(masters, self.tx.init(masters), jnp.float32(scale), jnp.int32(0))

    def step(self, params: Any, state: State, grads: Any) -> tuple[Any, State]:
        grads = jax.tree.map(lambda g: g.astype(jnp.float32) * (1 / state.scale), grads)
        updates, inner = self.tx.update(grads, state.inner, state.masters)
        masters = optax.apply_updates(state.masters, updates)
        if self.skip == "where":
            finite = jnp.array([jnp.isfinite(g).all() for g in jax.tree.leaves(grads)]).all()
            masters, inner = optax.tree.where(finite, (masters, inner), state[:2])
        else:
            finite = inner.last_finite
        clean = jnp.where(finite, state.clean + 1, 0)
        grow = clean == GROWTH_INTERVAL
        scale = state.scale * jnp.where(finite, jnp.where(grow, 2.0, 1.0), 0.5)
        state = State(masters, inner, scale, jnp.where(grow, 0, clean))
        return optax.tree.cast_like(masters, params), state
