"""The moment formats, by name."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from optax_mp._core import checks
from optax_mp._core.dtypes import real_dtype
from optax_mp._formats.factored import Factored
from optax_mp._formats.int8 import Int8
from optax_mp._formats.moment_format import Floats, MomentFormat, Momentum, MomentumFormat
from optax_mp._formats.recognition import format_of

F = TypeVar("F", bound=MomentFormat)
MomentsSpec = str | jax.typing.DTypeLike

FORMATS: dict[str, MomentFormat] = {}


def register(storage: F) -> F:
    """Makes `moments=storage.name` choose `storage`, and lets the readers know its states."""
    if FORMATS.setdefault(storage.name, storage) != storage:
        raise ValueError(f"Another format is called {storage.name!r}. Saved states go by the name.")
    return storage


def _floats(name: str, first: Any, second: Any) -> Floats:
    return Floats(name, (np.dtype(first), np.dtype(second)))


register(_floats("float32", jnp.float32, jnp.float32))
register(_floats("bfloat16", jnp.bfloat16, jnp.bfloat16))
register(Int8("int8", down_columns=False))
register(Int8("int8_columns", down_columns=True))
register(Factored("factored"))

# What `mu_dtype` chooses: a 16-bit first moment beside a float32 second one.
_BY_MU_DTYPE: dict[str, MomentFormat] = {
    dtype: _floats(f"mu-{dtype}", dtype, jnp.float32) for dtype in ("bfloat16", "float16")
}


def chosen(moments: MomentsSpec, mu_dtype: Any = None) -> MomentFormat:
    """The format that these arguments ask for."""
    is_dtype = isinstance(moments, (np.dtype, type)) and moments not in (int, float)
    name = checks.choice("moments", np.dtype(moments).name if is_dtype else moments, FORMATS)
    storage = FORMATS[name]
    if mu_dtype is None or (dtype := checks.float_dtype("mu_dtype", mu_dtype)) == storage.dtypes[0]:
        return storage
    if name != "float32" or dtype.name not in _BY_MU_DTYPE:
        raise ValueError(
            f"mu_dtype={dtype.name} can't go with moments={name!r}. It may be float32, bfloat16 "
            "or float16 beside moments='float32'; the other formats set both moments themselves."
        )
    return _BY_MU_DTYPE[dtype.name]


def chosen_for_momentum(who: str, moments: MomentsSpec, mu_dtype: Any = None) -> MomentumFormat:
    storage = chosen(moments, mu_dtype)
    if not isinstance(storage, MomentumFormat):
        raise ValueError(
            f"moments={storage.name!r} needs Adam's second moment, and {who} has none. Pass "
            "'bfloat16' or 'int8'. Muon's other leaves can have it: adamw=optax_mp.adamw(...)."
        )
    return storage


def named(name: str) -> MomentFormat:
    """The format whose `name` a state has recorded."""
    known = FORMATS | {storage.name: storage for storage in _BY_MU_DTYPE.values()}
    if name not in known:
        raise ValueError(
            f"The state's moments have the format {name!r}, which is unknown here. Import the "
            "code that registers it, or upgrade optax_mp."
        )
    return known[name]


def of_momentum(stored: Momentum) -> MomentumFormat:
    """The format of a stored momentum, told from its arrays: the state of Lion or Muon records no
    name.
    """
    candidates = [storage for storage in FORMATS.values() if isinstance(storage, MomentumFormat)]
    dtype = stored.values.dtype
    if jnp.issubdtype(dtype, jnp.inexact):
        candidates.append(_floats(dtype.name, dtype, real_dtype(dtype)))
    return format_of(stored, candidates)
