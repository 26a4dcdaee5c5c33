"""An attention as a call of a kernel, with the arguments of `jax.nn.dot_product_attention`."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from optax_mp._attention import layouts, terms
from optax_mp._attention.diagonals import HIDES
from optax_mp._attention.frames import Frame
from optax_mp._attention.terms import Terms
from optax_mp._blockwise import bands
from optax_mp._blockwise.attentions import Attention
from optax_mp._core.dtypes import SIXTEEN_BITS
from optax_mp._programs import precision


def _merged(x: jax.Array, frame: Frame, heads: Sequence[layouts.Factor]) -> jax.Array:
    """With one axis for the batch and one for the heads. One of length 1 stays so."""
    sizes: list[int] = []
    shape, first = [], 0
    for factors in (frame.batch[:-1], heads):
        own = x.shape[first : (first := first + len(factors))]
        sizes += own if math.prod(own) == 1 else layouts.sizes(factors)
        shape.append(1 if math.prod(own) == 1 else math.prod(layouts.sizes(factors)))
    return jnp.broadcast_to(x, (*sizes, *x.shape[-2:])).reshape(*shape, *x.shape[-2:])


def _band_arguments(frame: Frame, own: Terms) -> dict[str, Any]:
    right, left = -own.band.first, own.band.last
    found: dict[str, Any] = {} if right else {"is_causal": True}
    if left < frame.queries.size - 1 or 0 < right < frame.keys.size - 1:
        found["local_window_size"] = left, right
    return found


def _visible(frame: Frame, own: Terms, mask: Any) -> jax.Array:
    """The keys that neither the mask nor the band hides."""
    live = jnp.ones([1] * len(frame.factors), bool) if mask is None else mask
    if own.band.hides_some(frame):
        offsets = jnp.arange(frame.queries.size)[:, None] - jnp.arange(frame.keys.size)[None]
        inside = (own.band.first <= offsets) & (offsets <= own.band.last)
        live &= jnp.expand_dims(inside, range(live.ndim - 2))
    return live


def _without_a_key(visible: jax.Array, bias: Any) -> jax.Array:
    return ~(visible if bias is None else visible & (bias > HIDES / 10)).any(-1, keepdims=True)


def _rounded_bias(bias: jax.Array, visible: jax.Array, dtype: Any) -> jax.Array:
    """In the kernel's dtype, where 16 bits of a bias of 500 would be off by 1.

    A softmax is the same whatever is taken from a row. Less its greatest visible value, a row is
    small wherever a key has any weight, and so rounds no worse than the scores do.
    """
    if dtype not in SIXTEEN_BITS:
        return bias.astype(dtype)
    if bias.dtype != dtype:
        top = jnp.where(visible, lax.stop_gradient(bias), -jnp.inf).max(-1, keepdims=True)
        bias -= jnp.where(jnp.isfinite(top), top, 0)
        bias = jnp.where(bias > 0, 0, bias)  # a hidden key's must not outweigh its mask
    # With room for a kernel to add its own filler.
    return jnp.maximum(bias, float(jnp.finfo(dtype).min / 4)).astype(dtype)


def _label(plan: Attention) -> str:
    """Tells an attention from the others, in the same way in each trace."""
    return f"{'/'.join(plan.scores.matmul.site.scopes)} at {plan.scores.matmul.source_line}"


def _dtype(plan: Attention, query: jax.Array) -> Any:
    """That of the autocast around it, unless the model has chosen one."""
    lowered_to = precision.lowered_to.value
    if lowered_to is None or query.dtype != jnp.float32:
        return query.dtype
    is_open = all(
        precision.KEPT_SCOPE not in x.site.scopes and precision.has_open_precision(x.equation)
        for x in plan.matmuls
    )
    if not is_open or _label(plan) in precision.kept_attentions.value:
        raise NotImplementedError("it is kept in float32")
    return lowered_to


def _named(plan: Attention, arrays: Sequence[jax.Array]) -> Iterator[jax.Array]:
    """The query, the key and the value, each where its matmul was."""
    for matmul, x in zip((plan.scores.matmul, *plan.matmuls), arrays):
        with matmul.in_its_place():
            named = checkpoint_name(x, precision.FUSED_NAME + _label(plan))
        yield named


def attend(plan: Attention, kernel: Callable, arrays: Sequence, given: dict) -> jax.Array:
    """As `bands.attend`, with each leaf's array in `given`. It may raise `NotImplementedError`."""
    frame, own, (query, key, value) = plan.frame, plan.terms, arrays
    assert isinstance(own, Terms)
    if key.shape != value.shape:
        raise NotImplementedError("its values have another size than its keys")
    dtype, beside = _dtype(plan, query), own.sides.smallest([given[x] for x in own.sides.leaves])
    mask, bias = own.mask(beside), own.bias(beside)
    if dtype != query.dtype:
        query, key, value = _named(plan, arrays)
    for (link, place), power in own.factors.items():
        query *= beside[link][place].astype(query.dtype) ** power
    if dtype != key.dtype and not own.band.hides_some(frame):
        key = checkpoint_name(key, precision.KEYS_NAME)
        key -= terms.centre(key, frame, mask, bias)

    # A kernel may give anything for a query with no key, so it gets none such.
    may_be_empty = not own.band.shows_a_key and (own.masks or own.biases)
    visible = _visible(frame, own, mask)
    empty = _without_a_key(visible, bias) if may_be_empty else None
    heads, options = [frame.batch[-1], *frame.groups], _band_arguments(frame, own)
    if mask is not None:
        options["mask"] = _merged(mask if empty is None else mask | empty, frame, heads)
    if bias is not None:
        bias = bias if empty is None else jnp.where(empty, 0, bias)
        options["bias"] = _merged(_rounded_bias(bias, visible, dtype), frame, heads)
    if not math.isclose(own.scale, key.shape[-1] ** -0.5, rel_tol=1e-6):
        options["scale"] = own.scale
    operands = _merged(query, frame, heads), *(_merged(x, frame, heads[:1]) for x in (key, value))
    mixed = kernel(*(x.swapaxes(1, 2).astype(dtype) for x in operands), **options)
    if getattr(mixed, "shape", None) != (wanted := operands[0].swapaxes(1, 2).shape):
        raise TypeError(
            f"The attention= function must return one array like its query, {wanted}, which is "
            f"(batch, tokens, heads, size). It gave {jax.tree.map(jnp.shape, mixed)}."
        )
    mixed = mixed.swapaxes(1, 2).reshape(query.shape).astype(frame.operands[3].value.dtype)
    if empty is None:
        return mixed
    if own.fills_evenly:
        others = jnp.expand_dims(value.mean(-2), range(len(frame.batch), query.ndim - 1))
    else:
        leaves = [given[x] for x in plan.sides.leaves]
        others = lax.cond(
            empty.any(), lambda: bands.with_all_keys(plan, arrays, leaves), lambda: mixed
        )
    return jnp.where(empty, others.astype(mixed.dtype), mixed)
