"""What an `autocast` and the rewrites inside it tell each other."""

import jax
from jax import lax

from optax_mp._programs.jaxprs import Equation

KEPT_SCOPE = "keep_float32"
# Around the blocks of an attention whose queries share too few keys for a centre.
BANDS_SCOPE = "bands"
# The name of a kernel's keys, which are rounded only after they are centred.
KEYS_NAME = "keys of an attention"
# An operand that is rounded for a kernel is named by this and its attention's label. It stands in
# the place of the matmul that would have read it, so that `keep=` can be matched against it.
FUSED_NAME = "operand of the fused attention "
# The names of a float8 matmul's scales, and the start of that of its result before they apply.
FLOAT8_SCALE, FLOAT8_RESULT = "float8 scale", "float8 result"

# While an autocast traces its function: the dtype that it will round to, and the labels of the
# attentions that it keeps in float32.
downcast_to = jax.make_user_context(None)
kept_attentions = jax.make_user_context(frozenset[str]())
# And the number of rows that its matmuls would like each side to be a multiple of.
wanted_multiple = jax.make_user_context(1)


def has_open_precision(matmul: Equation) -> bool:
    """Whether a matmul leaves its precision to us: it asks for neither a precision nor an
    algorithm.
    """
    precision = matmul.params["precision"]
    precisions = precision if type(precision) is tuple else [precision]
    usual = None, lax.Precision.DEFAULT, lax.DotAlgorithmPreset.DEFAULT
    return all(x in usual for x in precisions)
