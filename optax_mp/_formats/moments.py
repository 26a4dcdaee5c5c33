"""The moment formats, by name."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from optax_mp._core import checks
from optax_mp._formats.int8 import Int8
from optax_mp._formats.moment_format import Floats, MomentFormat, Momentum


def _floats(name: str, first: Any, second: Any) -> Floats:
    return Floats(name, (np.dtype(first), np.dtype(second)))


FORMATS: dict[str, MomentFormat] = {
    form.name: form
    for form in (
        _floats("float32", jnp.float32, jnp.float32),
        _floats("bfloat16", jnp.bfloat16, jnp.bfloat16),
        Int8("int8", down_columns=False),
        Int8("int8_columns", down_columns=True),
    )
}
# What `mu_dtype` chooses: a narrow first moment beside a float32 second one.
_BY_MU_DTYPE: dict[str, MomentFormat] = {
    dtype: _floats(f"mu-{dtype}", dtype, jnp.float32) for dtype in ("bfloat16", "float16")
}


def chosen(moments: str, mu_dtype: Any = None) -> MomentFormat:
    """The format that these arguments ask for."""
    form = FORMATS[checks.choice("moments", moments, FORMATS)]
    if mu_dtype is None or (dtype := checks.float_dtype("mu_dtype", mu_dtype)) == form.dtypes[0]:
        return form
    if moments != "float32" or dtype.name not in _BY_MU_DTYPE:
        raise ValueError(
            f"mu_dtype={dtype.name} can't go with moments={moments!r}. It may be float32, bfloat16 "
            "or float16 beside moments='float32'; the other formats set both moments themselves."
        )
    return _BY_MU_DTYPE[dtype.name]


def named(name: str) -> MomentFormat:
    """The format whose `name` a state has recorded."""
    return next(form for form in (*FORMATS.values(), *_BY_MU_DTYPE.values()) if form.name == name)


def format_of(stored: Momentum) -> MomentFormat:
    """The format of a saved momentum."""
    dtype = stored.values.dtype
    known = (form for form in FORMATS.values() if form.holds(stored))
    return next(known, Floats("float32", (dtype, dtype)))
