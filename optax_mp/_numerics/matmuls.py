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


class Matmuls(NamedTuple):
    """Matmuls with inputs in `dtype`, summed and returned in 32 bits or more."""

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
    def suit_gram_iteration(self) -> bool:
        """Even float16 leaves a matrix of low rank ten times as far off as plain bfloat16 steps."""
        return not self.is_low_precision

    def cuts(self, size: int) -> bool:
        return self.panels > 1 and size >= self.least_cut

    def general(self, a: jax.Array, b: jax.Array, b_axis: int = 0) -> jax.Array:
        # GPUs and TPUs would round float32 inputs to fewer bits by default.
        return lax.dot_general(
            a.astype(self.dtype),
            b.astype(self.dtype),
            (((1,), (b_axis,)), ((), ())),
            precision=lax.Precision.DEFAULT if self.is_low_precision else lax.Precision.HIGHEST,
            preferred_element_type=a.dtype,
        )

    def symmetric(self, a: jax.Array, b: jax.Array) -> jax.Array:
        """`a @ bᴴ`, known to be Hermitian. Only the blocks from the diagonal up are computed."""
        b, panels = jnp.conj(b), range(self.panels)
        if not self.cuts(len(a)):
            return self.general(a, b, 1)
        edges = [len(a) * i // self.panels for i in range(self.panels + 1)]
        left, right = ([x[start:end] for start, end in itertools.pairwise(edges)] for x in (a, b))
        blocks = {}
        for i, j in itertools.combinations_with_replacement(panels, 2):
            block = self.general(left[i], right[j], 1)
            blocks[j, i] = jnp.conj(block).T
            blocks[i, j] = block
        return jnp.block([[blocks[i, j] for j in panels] for i in panels])
