"""Newton-Schulz's matmuls, as each platform does them best."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# For each platform: the inputs' default dtype, the panels that a symmetric matmul is cut into,
# and the size from which that pays. A TPU has no float16 matmuls.
_BY_PLATFORM = {
    "cpu": (jnp.float32, 4, 384),
    "gpu": (jnp.float16, 2, 4096),
    "tpu": (jnp.bfloat16, 1, 0),
}
_LEAST_GRAM_SIDE = 512  # below it, a GPU's time goes into launching the matmuls


class Matmuls(NamedTuple):
    """Matmuls with inputs in `dtype`, summed in 32 bits or more. A result is stored like `a`."""

    dtype: np.dtype
    panels: int
    least_cut: int

    @classmethod
    def of(cls, platform: str, matrices: np.dtype, wanted: np.dtype | None) -> "Matmuls":
        default, panels, least_cut = _BY_PLATFORM[platform]
        if wanted is None or matrices.kind == "c":
            wanted = np.dtype(default) if matrices == np.float32 else matrices
        return cls(wanted, panels, least_cut)

    @property
    def is_low_precision(self) -> bool:
        return self.dtype.itemsize < 4

    @property
    def stores_float16(self) -> bool:
        """Whether the matrices stay in 16 bits between the matmuls.

        float16 has the bits for that, and bfloat16 hasn't.
        """
        return self.dtype == jnp.float16

    def suit_gram_iteration(self, side: int) -> bool:
        """Whether to iterate on the Gram matrix.

        bfloat16 is too coarse for that, and in float16 it costs accuracy, so it has to save time.
        """
        return side >= _LEAST_GRAM_SIDE if self.stores_float16 else not self.is_low_precision

    def cuts(self, size: int) -> bool:
        return self.panels > 1 and size >= self.least_cut

    def general(self, a: jax.Array, b: jax.Array, axes: tuple[int, int] = (1, 0)) -> jax.Array:
        """A matmul that sums over `axes`."""
        # GPUs and TPUs would round float32 inputs to fewer bits by default.
        return lax.dot_general(
            a.astype(self.dtype),
            b.astype(self.dtype),
            ((axes[:1], axes[1:]), ((), ())),
            precision=lax.Precision.DEFAULT if self.is_low_precision else lax.Precision.HIGHEST,
            preferred_element_type=a.dtype,
        )

    def symmetric(self, a: jax.Array, b: jax.Array, axis: int = 1) -> jax.Array:
        """`a @ bᴴ`, known to be Hermitian. Only the blocks from the diagonal up are computed.

        With `axis=0` it is `a.T @ b`, for real matrices.
        """
        b, panels, side = jnp.conj(b), range(self.panels), a.shape[1 - axis]
        if not self.cuts(side):
            return self.general(a, b, (axis, axis))
        edges = list(itertools.pairwise(side * i // self.panels for i in range(self.panels + 1)))
        left, right = (
            [lax.slice_in_dim(x, *ends, axis=1 - axis) for ends in edges] for x in (a, b)
        )
        blocks = {}
        for i, j in itertools.combinations_with_replacement(panels, 2):
            block = self.general(left[i], right[j], (axis, axis))
            blocks[j, i] = jnp.conj(block).T
            blocks[i, j] = block
        return jnp.block([[blocks[i, j] for j in panels] for i in panels])

    def commuting(self, a: jax.Array, b: jax.Array, transposed: bool = False) -> jax.Array:
        """`a @ b` or `a @ b.T`, for Hermitian matrices that commute.

        Rounded to float16 they only nearly are and do, so there the whole product is computed.
        """
        if self.stores_float16:
            return self.general(a, b, (1, int(transposed)))
        return self.symmetric(a, b)
