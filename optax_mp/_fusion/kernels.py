"""An attention as a call of a kernel, with the arguments of `jax.nn.dot_product_attention`."""

import functools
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
from optax_mp._core.dtypes import SIXTEEN_BITS
from optax_mp._fusion import bands, cudnn, cudnn_internals, documents, support
from optax_mp._fusion.plans import Attention, MaskKind
from optax_mp._fusion.support import Kernel
from optax_mp._programs import jaxprs, precision
from optax_mp._programs.graph import Value
from optax_mp._slicing.blocks import recomputed_whole

_LARGEST_MASK = 2**30  # in elements. A branch that seldom runs would still reserve its memory.


def _merged(x: jax.Array, frame: Frame, heads: Sequence[layouts.Factor]) -> jax.Array:
    """The array with one axis for the batch and one for the heads. An axis of length 1 stays so."""
    sizes: list[int] = []
    shape, first = [], 0
    for factors in (frame.batch[:-1], heads):
        own = x.shape[first : (first := first + len(factors))]
        sizes += own if math.prod(own) == 1 else layouts.sizes(factors)
        shape.append(1 if math.prod(own) == 1 else math.prod(layouts.sizes(factors)))
    return jnp.broadcast_to(x, (*sizes, *x.shape[-2:])).reshape(*shape, *x.shape[-2:])


def _rounded_bias(bias: jax.Array, visible: jax.Array, dtype: Any) -> jax.Array:
    """The bias in the kernel's dtype.

    It is shifted first, as in 16 bits a bias of 500 would be off by 1.

    A softmax is the same whatever is taken from a row. Less its greatest visible value, a row is
    small wherever a key has any weight, and so rounds no worse than the scores do.
    """
    if dtype not in SIXTEEN_BITS:
        return bias.astype(dtype)
    if bias.dtype != dtype:
        # With its derivative, which takes the rounding of a row's sum out of a learned bias's.
        top = jnp.where(visible, bias, -jnp.inf).max(-1, keepdims=True)
        bias -= jnp.where(jnp.isfinite(top), top, 0)
        bias = jnp.where(bias > 0, 0, bias)  # a hidden key's must not outweigh its mask
    # With room for a kernel to add its own filler.
    return jnp.maximum(bias, float(jnp.finfo(dtype).min / 4)).astype(dtype)


def _named(plan: Attention, arrays: Sequence[jax.Array]) -> Iterator[jax.Array]:
    """The query, the key and the value, each where its matmul was."""
    for matmul, x in zip((plan.scores.matmul, *plan.matmuls), arrays):
        with matmul.in_its_place():
            named = checkpoint_name(x, precision.FUSED_NAME + support.label(plan.scores.matmul))
        yield named


class _Masking:
    """The mask and the bias as the frame has them, made anew from their leaves.

    Attributes:
        visible: The keys that neither the mask nor the band hides.
        empty: The queries that have no key. None if there can't be any.
    """

    def __init__(self, frame: Frame, own: Terms, given: dict[Value, Any]) -> None:
        self._frame, self._heads = frame, [frame.batch[-1], *frame.groups]
        self.beside = own.mask_inputs.smallest([given[x] for x in own.mask_inputs.leaves])
        self.mask, self.bias = own.mask(self.beside), own.bias(self.beside)
        self.in_band = jnp.ones([1] * len(frame.factors), bool)
        if own.band.hides_some(frame):
            offsets = jnp.arange(frame.queries.size)[:, None] - jnp.arange(frame.keys.size)[None]
            inside = (own.band.first <= offsets) & (offsets <= own.band.last)
            self.in_band = jnp.expand_dims(inside, range(len(frame.factors) - 2))
        self.visible = self.in_band if self.mask is None else self.mask & self.in_band
        self.empty = None
        if not own.band.shows_a_key and (own.masks or own.biases):
            live = self.visible if self.bias is None else self.visible & (self.bias > HIDES / 10)
            self.empty = ~live.any(-1, keepdims=True)

    def arguments(self, dtype: Any) -> dict[str, jax.Array]:
        """The kernel's mask and bias.

        A kernel may give anything for a query that sees no key, so it gets no such query.
        """
        found, empty = {}, self.empty
        if self.mask is not None:
            found["mask"] = self.mask if empty is None else self.mask | empty
        if self.bias is not None:
            bias = self.bias if empty is None else jnp.where(empty, 0, self.bias)
            found["bias"] = _rounded_bias(bias, self.visible, dtype)
        return {name: _merged(x, self._frame, self._heads) for name, x in found.items()}

    def by_rows(self, x: jax.Array) -> jax.Array | None:
        """The mask as (rows, queries, keys), where each may be 1, or None if it differs between the
        heads.
        """
        merged = _merged(x, self._frame, self._heads)
        return merged[:, 0] if merged.shape[1] == 1 else None


class _Call:
    """One call of a kernel. Its methods return the result as the frame has it."""

    def __init__(
        self, plan: Attention, arrays: Sequence[jax.Array], given: dict[Value, Any]
    ) -> None:
        assert isinstance(plan.terms, Terms)
        frame, own, (query, key, value) = plan.frame, plan.terms, arrays
        self._plan, self._arrays, self._given = plan, arrays, given
        self._masking_anew = functools.partial(_Masking, frame, own, given)
        self.masking, self._dtype = self._masking_anew(), support.dtype_of(frame)
        if self._dtype != query.dtype:
            query, key, value = _named(plan, arrays)
        for (op, place), power in own.factors.items():
            query *= self.masking.beside[op][place].astype(query.dtype) ** power
        if self._dtype != key.dtype and not own.band.hides_some(frame):
            key = checkpoint_name(key, precision.KEYS_NAME)
            key -= terms.centre(key, frame, self.masking.mask, self.masking.bias)

        heads = [frame.batch[-1], *frame.groups]
        merged = _merged(query, frame, heads), *(_merged(x, frame, heads[:1]) for x in (key, value))
        rounded = (x.swapaxes(1, 2).astype(self._dtype) for x in merged)
        self._operands = dict(zip(("query", "key", "value"), rounded))
        self._options = support.band_arguments(frame, own)
        if not math.isclose(own.scale, key.shape[-1] ** -0.5, rel_tol=1e-6):
            self._options["scale"] = own.scale

    def _in_the_frame(self, mixed: jax.Array) -> jax.Array:
        return mixed.swapaxes(1, 2).reshape(self._arrays[0].shape)

    def in_xla(self) -> jax.Array:
        leaves = [self._given[x] for x in self._plan.mask_inputs.leaves]
        return bands.with_all_keys(self._plan, self._arrays, leaves)

    def by_function(self, kernel: Callable) -> jax.Array:
        arguments = self.masking.arguments(self._dtype) | self._options
        mixed = kernel(*self._operands.values(), **arguments)
        if getattr(mixed, "shape", None) != (wanted := self._operands["query"].shape):
            raise TypeError(
                f"The attention= function must return one array like its query, {wanted}, which is "
                f"(batch, tokens, heads, size). It gave {jax.tree.map(jnp.shape, mixed)}."
            )
        return self._in_the_frame(mixed)

    def _on_each_device(self, fn: Callable, **arrays: jax.Array) -> jax.Array:
        split = support.split_of(self._plan.frame)
        assert split is not None
        mixed = split.run(functools.partial(fn, **self._options), self._operands | arrays)
        return self._in_the_frame(mixed)

    def _by_documents(self, visible: jax.Array, in_band: jax.Array) -> jax.Array:
        def by_the_mask() -> jax.Array:
            if visible.size > _LARGEST_MASK:
                return self.in_xla().astype(self._dtype)
            # Made here, or the whole mask would exist on every call.
            arguments = self._masking_anew().arguments(self._dtype)
            return self._on_each_device(cudnn.attention, **arguments)

        begins = documents.starts(visible)
        return lax.cond(
            documents.describe(begins, visible, in_band),
            lambda: self._on_each_device(documents.attention, begins=begins),
            recomputed_whole(by_the_mask),
        )

    def by_cudnn(self) -> jax.Array:
        masking, kind = self.masking, self._plan.mask_kind
        rows, queries = self._operands["query"].shape[:2]
        keys = self._operands["key"].shape[1]
        mask = None if masking.mask is None else masking.by_rows(masking.mask)
        if mask is not None and masking.bias is None:
            # Beyond a length, a window could leave a query with no key.
            if kind is MaskKind.LENGTH and "local_window_size" not in self._options:
                lengths = jnp.broadcast_to(mask.any(1), (rows, keys)).sum(-1, jnp.int32)
                return self._on_each_device(cudnn.attention, lengths=jnp.maximum(lengths, 1))
            fits_offsets = queries == keys and queries % 2 == 0
            fits_offsets &= self._operands["query"].size < 2**31 and not jaxprs.is_under_vmap()
            if kind is MaskKind.DOCUMENTS and fits_offsets and cudnn_internals.takes_offsets():
                in_band = masking.by_rows(masking.in_band)
                assert in_band is not None
                return self._by_documents(
                    jnp.broadcast_to(mask & in_band, (rows, queries, keys)), in_band
                )
        return self._on_each_device(cudnn.attention, **masking.arguments(self._dtype))


def attend(plan: Attention, kernel: Kernel, arrays: Sequence, given: dict) -> jax.Array:
    """As `bands.attend`, with each leaf's array in `given`. It may raise `NotImplementedError`."""
    assert isinstance(plan.terms, Terms)
    call, frame = _Call(plan, arrays, given), plan.frame
    mixed = call.by_function(kernel.function) if kernel.function else call.by_cudnn()
    mixed = mixed.astype(frame.operands[3].value.dtype)
    if (empty := call.masking.empty) is None:
        return mixed
    if plan.terms.fills_evenly:
        others = jnp.expand_dims(arrays[2].mean(-2), range(len(frame.batch), mixed.ndim - 1))
    else:
        others = lax.cond(empty.any(), call.in_xla, lambda: mixed)
    return jnp.where(empty, others.astype(mixed.dtype), mixed)
