"""The optimizer steps that the accelerator benchmarks compare, both compiled and timed.

Each unscales, checks, clips by the global norm, runs AdamW in float32 and applies the update.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import optax_mp as omp
from benchmarks import harness
from benchmarks.step import RATE, SCALE, assembly

Step = Callable[[Any, Any, Any], tuple[Any, Any]]


class Contender(NamedTuple):
    init: Callable[[Any], Any]
    step: Step  # `(params, state, grads) -> (params, state)`
    scale: Callable[[Any], jax.Array]  # from the state
    limit: float | None = None  # bytes a parameter: the gradient twice, all else once each way
    dtype: Any = jnp.bfloat16  # of the weights
    grad_dtype: Any = None  # None for that of the weights

    def train_step(self, loss: Callable[[Any, Any], jax.Array]) -> Step:
        """`(params, state, batch) -> (params, state)`, with the model run in 16 bits."""

        def step(params: Any, state: Any, batch: Any) -> tuple[Any, Any]:
            narrow = omp.cast(params, jnp.bfloat16) if self.dtype == jnp.float32 else params
            grads = jax.grad(lambda p: loss(p, batch) * self.scale(state))(narrow)
            return self.step(params, state, grads)

        return step


def ours(
    limit: float | None,
    inner: optax.GradientTransformation | None = None,
    dtype: Any = jnp.bfloat16,
    **options: Any,
) -> Contender:
    clipped = optax.chain(omp.clip_by_global_norm(1.0), inner or omp.adamw(RATE))
    tx = omp.mixed_precision(clipped, loss_scale=omp.dynamic_loss_scale(SCALE), **options)
    return Contender(
        tx.init, harness.applying(tx), lambda s: s.scale_state.loss_scale, limit, dtype
    )


def flat_chain(limit: float) -> Contender:
    """It reads the gradient once more than the wrapper: the scaler and the clipper each measure."""
    clip, master = omp.clip_by_global_norm(1.0), omp.fp32_master(omp.adamw(RATE))
    tx = optax.chain(omp.dynamic_loss_scale(SCALE), clip, master)
    return Contender(tx.init, harness.applying(tx), lambda s: s[0].loss_scale, limit)


def by_hand() -> Contender:
    """It never reads the stored weight, so it can't see one that was edited."""
    peer = assembly("where")
    return Contender(lambda params: peer.init(params, SCALE), peer.step, lambda s: s.scale, 30)


def by_hand_as_updates() -> Contender:
    """The same with optax's interface, in which the new weight is the old one plus an update."""
    plain = by_hand()

    def step(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
        new, state = plain.step(params, state, grads)
        updates = optax.tree.sub(*(omp.cast(tree, jnp.float32) for tree in (new, params)))
        return optax.apply_updates(params, updates), state

    return plain._replace(step=step, limit=32)


def on_float32_weights() -> Contender:
    """optax without masters. The model casts the weights, in a pass of its own."""
    peer = assembly("where")

    def init(params: Any) -> Any:
        return peer.init(params, SCALE)._replace(masters=None), omp.cast(params, jnp.bfloat16)

    def step(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
        params, new = peer.step(params, state[0]._replace(masters=params), grads)
        narrow = omp.cast(jax.lax.optimization_barrier(params), jnp.bfloat16)
        return params, (new._replace(masters=None), narrow)

    return Contender(init, step, lambda s: s[0].scale, 34, jnp.float32, jnp.bfloat16)


BY_HAND = "optax by hand"
APPLIED = "optax by hand, through apply_updates"
STEPS = {
    BY_HAND: by_hand(),
    APPLIED: by_hand_as_updates(),
    "optax, float32 weights and their cast": on_float32_weights(),
    "full": ours(32),
    "full, flat chain": flat_chain(34),
    "full, float16": ours(32, dtype=jnp.float16),
    "full, optax.adamw inside": ours(32, optax.adamw(RATE)),
    "full, track_ema": ours(40, optax.chain(omp.adamw(RATE), omp.track_ema(0.999))),
    "float32 weights": ours(32, dtype=jnp.float32),
    "remainder": ours(28, master="remainder"),
    "stochastic": ours(24, master="stochastic"),
    "remainder, bfloat16 moments": ours(
        20, omp.adamw(RATE, moments="bfloat16"), master="remainder"
    ),
    "stochastic, bfloat16 moments": ours(
        16, omp.adamw(RATE, moments="bfloat16"), master="stochastic"
    ),
    "stochastic, compress_state(optax.adamw)": ours(
        16, omp.compress_state(optax.adamw(RATE)), master="stochastic"
    ),
    "remainder, int8 moments": ours(16.25, omp.adamw(RATE, moments="int8"), master="remainder"),
    "stochastic, int8 moments": ours(12.25, omp.adamw(RATE, moments="int8"), master="stochastic"),
    "remainder, int8_columns": ours(
        16.25, omp.adamw(RATE, moments="int8_columns"), master="remainder"
    ),
    "stochastic, int8_columns": ours(
        12.25, omp.adamw(RATE, moments="int8_columns"), master="stochastic"
    ),
    "remainder, factored": ours(14, omp.adamw(RATE, moments="factored"), master="remainder"),
    "stochastic, factored": ours(10, omp.adamw(RATE, moments="factored"), master="stochastic"),
}


# What our Newton-Schulz takes on each platform, for a peer to take too.
_PRODUCTS = {"cpu": "highest", "gpu": "F16_F16_F32", "tpu": "BF16_BF16_F32"}
OPTAX_MUON = "optax.contrib.muon"


def muons(platform: str) -> dict[str, Contender]:
    """Muon alone on float32 weights, with five steps. Without Nesterov, the formulas agree."""

    def alone(tx: optax.GradientTransformation, precision: str | None) -> Contender:
        def step(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
            with jax.default_matmul_precision(precision):
                return harness.applying(tx)(params, state, grads)

        return Contender(tx.init, step, lambda _: jnp.ones(()), dtype=jnp.float32)

    return {
        OPTAX_MUON: alone(optax.contrib.muon(0.02, nesterov=False), _PRODUCTS[platform]),
        "muon": alone(omp.muon(0.02, nesterov=False), None),
    }
