"""The formats of 8-bit moments."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_mp._core.platforms import by_gpu, fence, recomputed
from optax_mp._core.sharding import on_auto_axes, zeros_beside
from optax_mp._formats import quantization
from optax_mp._formats.groups import Groups
from optax_mp._formats.moment_format import AdamRule, Key, Moments, Momentum, MomentumFormat

_LARGEST_ROOT = 1e19  # its square is a finite float32


@dataclasses.dataclass(frozen=True)
class Int8(MomentumFormat):
    """Moments quantized to 8 bits, with scales for each group.

    A step reads the moments and the gradient twice: to fit the scales, and to quantize.
    That moves fewer bytes than keeping the new moments in float32 in between.
    """

    name: str
    down_columns: bool
    dtypes = np.dtype(np.int8), np.dtype(np.uint8)
    needs_noise = True
    has_scales = True

    def _groups(self, x: jax.Array) -> Groups:
        return Groups.of(x.shape, self.down_columns)

    def pair_bytes(self, shape: tuple[int, ...]) -> tuple[int, int]:
        each = math.prod(shape) + 4 * math.prod(Groups.of(shape, self.down_columns).scale_shape)
        return each, each

    def zeros(self, like: jax.Array) -> Momentum:
        scale = zeros_beside(like, self._groups(like).scale_shape, jnp.float32)
        return Momentum(jnp.zeros_like(like, jnp.int8), scale)

    def holds(self, stored: Any) -> bool:
        if not isinstance(stored, Momentum) or stored.values.dtype != np.int8:
            return super().holds(stored)
        scale_shape = self._groups(stored.values).scale_shape
        return stored.scale is not None and stored.scale.shape == scale_shape

    def _encode(self, momentum: jax.Array, scale: jax.Array, key: Any) -> Momentum:
        values = self._groups(momentum).elementwise(
            quantization.encode_signed, [momentum], scale, key
        )
        return Momentum(values, scale)

    def encode(self, momentum: jax.Array, key: Key, like: Momentum) -> Momentum:
        def encode(momentum: jax.Array, key: Key) -> Momentum:
            groups = self._groups(momentum)
            return self._encode(momentum, quantization.fit_scale(groups, groups.cut(momentum)), key)

        return on_auto_axes(encode, momentum.astype(jnp.float32), key, like=like)

    def decode(self, stored: Momentum) -> jax.Array:
        decode = functools.partial(
            self._groups(stored.values).elementwise, quantization.decode_signed
        )
        return on_auto_axes(decode, stored[:1], stored.scale, like=stored.values)

    def advance(
        self, stored: Momentum, grad: jax.Array, rule: Callable, key: Key
    ) -> tuple[Momentum, jax.Array]:
        def advance(stored: Any, grad: jax.Array, rule: Callable, key: Key) -> Any:
            groups = self._groups(grad)
            old = quantization.decode_signed(
                groups.beside, groups.cut(stored.values), recomputed(stored.scale)
            )
            scale = quantization.fit_scale(groups, rule(old, groups.cut(grad))[0])
            new, direction = rule(self.decode(stored), grad)
            return self._encode(new, scale, key), direction

        return on_auto_axes(advance, stored, grad, rule, key, like=(stored, grad))

    def zeros_pair(self, like: jax.Array) -> Moments:
        shape = self._groups(like).scale_shape
        scales = (zeros_beside(like, shape, dtype) for dtype in (jnp.float32, jnp.int16, jnp.int16))
        first, second = (jnp.zeros_like(like, dtype) for dtype in self.dtypes)
        return Moments(first, second, quantization.Scales(*scales))

    def _encode_pair(self, pair: Any, scales: quantization.Scales, key: Any) -> Moments:
        scales = fence(scales, key)  # or each of its readers would fit it again
        first, second = self._groups(pair[0]).elementwise(
            quantization.encode_moments, pair, scales, key
        )
        return Moments(first, second, scales)

    def encode_pair(self, first: jax.Array, second: jax.Array, key: Key, like: Moments) -> Moments:
        def encode(pair: Any, key: Key, old: quantization.Scales) -> Moments:
            groups = self._groups(first)
            scales = quantization.initial_scales(
                groups, groups.cut(pair[0]), groups.cut(pair[1]), old
            )
            return self._encode_pair(pair, scales, key)

        pair = first.astype(jnp.float32), second.astype(jnp.float32)
        return on_auto_axes(encode, pair, key, like.statistics, like=like)

    def decode_pair(self, stored: Moments) -> tuple[jax.Array, jax.Array]:
        decode = functools.partial(
            self._groups(stored.first).elementwise, quantization.decode_moments
        )
        return on_auto_axes(decode, stored[:2], stored.statistics, like=stored[:2])

    def _advance_pair(
        self, stored: Moments, grad: jax.Array, rule: AdamRule, key: Key
    ) -> tuple[Moments, Any]:
        def advance(stored: Any, grad: jax.Array, rule: AdamRule, key: Key) -> Any:
            def average(first: Any, second: Any, grad: Any) -> Any:
                # An infinite second moment would spoil the scale of its whole group.
                return rule.average(first, second, jnp.clip(grad, -_LARGEST_ROOT, _LARGEST_ROOT))

            groups = self._groups(grad)
            first, second, cut_grad = map(groups.cut, (stored.first, stored.second, grad))
            scales = quantization.next_scales(
                groups, first, second, stored.statistics, cut_grad, average
            )
            exact = average(*self.decode_pair(stored), grad)
            return self._encode_pair(exact, scales, key), exact

        return on_auto_axes(advance, stored, grad, rule, key, like=(stored, (grad, grad)))

    def _for_the_direction(self, stored: Moments, exact: Any) -> tuple[jax.Array, jax.Array]:
        """A GPU still has the exact moments at hand, and need not decode the new ones."""

        def as_they_are(stored: Moments, exact: Any) -> tuple[jax.Array, jax.Array]:
            def with_faults(spread: Any, first: jax.Array, scale: jax.Array) -> jax.Array:
                # An inf in the gradient shows only in the scale.
                return jnp.where(spread(jnp.isfinite(scale)), first, jnp.nan)

            first = functools.partial(self._groups(stored.first).elementwise, with_faults)
            scale = lax.stop_gradient(stored.statistics.first_scale)
            return on_auto_axes(first, exact[:1], scale, like=exact[0]), exact[1]

        return by_gpu(stored, exact, gpu=as_they_are, elsewhere=super()._for_the_direction)
