"""The steps before a softmax as a scale, biases and masks: all that a kernel can express."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from optax_mp._attention import masks, sides
from optax_mp._attention.diagonals import HIDES, Diagonals
from optax_mp._attention.frames import Frame, varies
from optax_mp._attention.masks import Band
from optax_mp._attention.recognition import Link
from optax_mp._attention.sides import Arrays, Sides, Spot
from optax_mp._programs import constants
from optax_mp._programs.graph import in_order

NEUTRAL = constants.COPIES - {"stop_gradient"}
_LEAST_SHARED = 8  # the mean of fewer keys is no better a centre than zero
_NEGLIGIBLE = 50  # a key whose bias is this far below a query's largest counts as hidden
_Place = tuple[int, int]  # a link, and one of its operands


@dataclasses.dataclass
class Terms:
    """They hold within `band`.

    Attributes:
        factors: What else multiplies a query's scores, with the power 1 or -1.
        biases: With the number that each is multiplied by.
        masks: With the value that lets a key be seen.
        fillers: What the masks put in place of a hidden score, and None for each later bias.
    """

    band: Band
    sides: Sides
    scale: float = 1.0
    factors: dict[_Place, int] = dataclasses.field(default_factory=dict)
    biases: dict[_Place, float] = dataclasses.field(default_factory=dict)
    masks: dict[_Place, bool] = dataclasses.field(default_factory=dict)
    fillers: list[float | None] = dataclasses.field(default_factory=list)

    def rescale(self, factor: float) -> None:
        self.scale *= factor
        self.biases = {place: x * factor for place, x in self.biases.items()}
        self.fillers = [x and x * factor for x in self.fillers]

    @property
    def fills_evenly(self) -> bool:
        """Whether a query with no key gets the mean of all values."""
        return len(set(self.fillers)) == 1 and self.fillers[0] not in (None, -jnp.inf)

    def bias(self, arrays: Arrays) -> jax.Array | None:
        found = [x * arrays[link][place] for (link, place), x in self.biases.items()]
        return functools.reduce(jnp.add, found) if found else None

    def mask(self, arrays: Arrays) -> jax.Array | None:
        found = [arrays[link][place] == x for (link, place), x in self.masks.items()]
        return functools.reduce(jnp.logical_and, found) if found else None


def terms_of(links: Sequence[Link], frame: Frame, band: Band, diagonals: Diagonals) -> Terms | Link:
    """Or the link that is none of these."""
    constant = functools.partial(masks.constant_within, band=band, diagonals=diagonals)
    everywhere = band.widened(frame)

    def is_judged(spot: Spot) -> bool:
        return bool(spot.queries and spot.keys) and spot in diagonals.known

    # Only its own masks: `diagonals` also knows those of all earlier layers.
    beside = (x for link in links for x in sides.beside(link, frame) if x and is_judged(x))
    own = in_order(beside, lambda spot: filter(is_judged, spot.operands() or []))
    values = {x: constant(x) for x in own}
    terms = Terms(band, Sides(frame, {spot: x for spot, x in values.items() if x is not None}))

    def takes(index: int, link: Link, spots: list[Any]) -> bool:
        name, position = link.node.name, link.position
        if name == "select_n" and len(spots) == 3 and spots[0].value.dtype == bool:
            terms.fillers.append(masks.constant_within(spots[3 - position], everywhere, diagonals))
            if constant(spots[0]) != position - 1:
                terms.masks[index, 0] = position == 2
                return terms.fillers[-1] is not None
            return True
        if len(spots) != 2 or (position and name in ("sub", "div")):
            return name in NEUTRAL
        side: Spot = spots[1 - position]
        value, place, power = constant(side), (index, 1 - position), -1 if name == "div" else 1
        if name in ("add", "sub"):
            terms.fillers.append(None)
            # A constant changes no softmax, unless the scores are lost in it.
            if value is None or abs(value) > _NEGLIGIBLE:
                terms.biases[place] = 1 if name == "add" else -1
            elif not value and not band.hides_some(frame):
                terms.fillers.pop()
            return True
        if name in ("mul", "div") and value is not None and value > 0:
            terms.rescale(value**power)
            return True
        if name in ("mul", "div") and not terms.fillers and not varies(side.value, side.keys):
            terms.factors[place] = power
            return True
        terms.fillers.append(None)
        return name == "max" and value is not None and value <= HIDES

    for index, link in enumerate(links):
        is_taken = takes(index, link, sides.beside(link, frame))
        if not is_taken or (
            terms.masks and any(x is not None and x > HIDES for x in terms.fillers)
        ):
            return link
    return terms


def centre(keys: jax.Array, frame: Frame, mask: Any, bias: Any) -> jax.Array:
    """The mean of the keys that every query sees, to take from all, as in SageAttention.

    Keys often share an offset that is far larger than their differences, and only those count. A
    hidden key must have no part in the mean, or it would change the others' roundings.
    """
    shifts = jnp.zeros([1] * len(frame.factors)) if bias is None else bias
    shifts = shifts if mask is None else jnp.where(mask, shifts, -jnp.inf)
    hidden = shifts < shifts.max(-1, keepdims=True) - _NEGLIGIBLE
    shared = ~hidden.any(range(len(frame.batch), hidden.ndim - 1))[..., None]
    shared = jnp.broadcast_to(shared, (*shared.shape[:-2], frame.keys.size, 1))
    count = shared.sum(-2, keys.dtype, keepdims=True)
    mean = jnp.where(shared, keys, 0).sum(-2, keepdims=True) / jnp.maximum(count, 1)
    return jax.lax.stop_gradient(jnp.where(count >= _LEAST_SHARED, mean, 0))
