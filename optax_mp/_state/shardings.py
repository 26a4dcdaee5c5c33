"""The shardings of an optimizer state, from those of the parameters."""

import jax
import optax
from jax.sharding import NamedSharding, PartitionSpec

from optax_mp._core import checks, wiring
from optax_mp._core.state_arrays import classify_arrays
from optax_mp._core.trees import PyTree, by_path
from optax_mp._core.warn import warn

_LEAST_MOVED = 8192  # elements; a smaller array isn't worth a transfer


def state_shardings(
    tx: optax.GradientTransformation, params: PyTree, *, memory_kind: str | None = None
) -> PyTree:
    """Tells how to shard an optimizer's state like its weights. Nothing is allocated.

    Masters, moments and accumulators shard like their weights, and the rest is replicated. Pass the
    result as `out_shardings` of a jitted `init`, to `jax.device_put`, or to a checkpoint library.

    Args:
        tx: Any optimizer.
        params: Arrays, or `jax.ShapeDtypeStruct`s with shardings.
        memory_kind: Where the large arrays lie. "pinned_host" keeps them off the device.

    Returns:
        A tree like `tx.init(params)`, with a sharding for each array.

    Examples:
        >>> tx, params = omp.fp32_master(omp.adamw(1e-3)), jnp.ones(8, jnp.bfloat16)
        >>> state = jax.jit(tx.init, out_shardings=omp.state_shardings(tx, params))(params)
        >>> state.masters.sharding == params.sharding
        True
    """
    if memory_kind is not None:
        checks.choice("memory_kind", memory_kind, ("device", "pinned_host", "unpinned_host"))
    leaves = {p: x for p, x in by_path(params).items() if getattr(x, "sharding", None) is not None}
    if not leaves:
        raise ValueError(
            "No leaf of params has a sharding. Pass arrays that are on their devices, or "
            "jax.ShapeDtypeStruct(shape, dtype, sharding=...)."
        )
    shardings = [x.sharding for x in leaves.values()]
    on_mesh = [s for s in shardings if isinstance(s, NamedSharding)]
    everywhere = NamedSharding(on_mesh[0].mesh, PartitionSpec()) if on_mesh else shardings[0]
    state = jax.eval_shape(checks.transformation("tx", tx).init, params)
    wiring.check(state)
    held = classify_arrays(state, leaves)

    is_sharded = not all(x.is_fully_replicated for x in on_mesh)
    for path, array in by_path(state).items():
        known = held.get(id(array))
        is_unknown = known is not None and known.owner is None and not known.declared
        if is_sharded and is_unknown and array.size >= _LEAST_MOVED:
            warn(
                f"The state's {path!r} doesn't show which parameter it belongs to, so it is "
                "replicated. To shard it, replace that entry of the result."
            )

    def sharding(array: jax.ShapeDtypeStruct) -> jax.sharding.Sharding:
        owner = held[id(array)].owner if id(array) in held else None
        weight = None if owner is None else leaves.get(owner)
        if weight is None or not isinstance(weight.sharding, NamedSharding):
            return everywhere
        if array.shape == weight.shape:
            return weight.sharding
        return held[id(array)].sharding(weight.sharding, array.shape)

    def in_its_memory(array: jax.ShapeDtypeStruct) -> jax.sharding.Sharding:
        if memory_kind is None or array.size < _LEAST_MOVED:
            return sharding(array)
        return sharding(array).with_memory_kind(memory_kind)

    return jax.tree.map(in_its_memory, state)
