"""The shardings of an optimizer state, from those of the parameters."""

from typing import Any

import jax
import optax
from jax.sharding import NamedSharding, PartitionSpec

from optax_mp._core import checks
from optax_mp._core.sharding import fitted
from optax_mp._core.trees import PyTree, by_path, map_named
from optax_mp._formats.adam_store import PACKED, LayoutArrays
from optax_mp._formats.codes import Grid


def _owner(path: str, params: dict[str, Any]) -> Any:
    """The parameter whose path is the longest ending of a path in the state, if any."""
    names = path.split("/")
    if names[-1] in LayoutArrays._fields or PACKED in names:
        return None
    if names[-1] in Grid._fields:
        names.pop()
    endings = ("/".join(names[start:]) for start in range(len(names)))
    return next((params[end] for end in endings if end in params), params.get("<root>"))


def state_shardings(tx: optax.GradientTransformation, params: PyTree) -> PyTree:
    """A tree of shardings like `tx.init(params)`. Nothing is allocated.

    Masters, moments and accumulators shard like their weights, and the rest is replicated. Pass
    it as `out_shardings` of a jitted `init`, to `jax.device_put`, or to a checkpoint library.

    Args:
        tx: Any optimizer.
        params: Arrays, or `jax.ShapeDtypeStruct`s with shardings.

    Example:
        >>> tx, params = omp.fp32_master(omp.adamw(1e-3)), jnp.ones(8, jnp.bfloat16)
        >>> state = jax.jit(tx.init, out_shardings=omp.state_shardings(tx, params))(params)
        >>> state.masters.sharding == params.sharding
        True
    """
    leaves = {p: x for p, x in by_path(params).items() if getattr(x, "sharding", None) is not None}
    if not leaves:
        raise ValueError(
            "No leaf of params has a sharding. Pass arrays that are on their devices, or "
            "jax.ShapeDtypeStruct(shape, dtype, sharding=...)."
        )
    shardings = [x.sharding for x in leaves.values()]
    on_mesh = [s for s in shardings if isinstance(s, NamedSharding)]
    everywhere = NamedSharding(on_mesh[0].mesh, PartitionSpec()) if on_mesh else shardings[0]

    def sharding(path: str, leaf: jax.ShapeDtypeStruct) -> jax.sharding.Sharding:
        weight = _owner(path, leaves)
        if weight is None or not isinstance(weight.sharding, NamedSharding):
            return everywhere
        return (
            weight.sharding if leaf.shape == weight.shape else fitted(weight.sharding, leaf.shape)
        )

    return map_named(sharding, jax.eval_shape(checks.transformation("tx", tx).init, params))
