"""The argument `stacked=`: which axes of a leaf count layers or experts."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from optax_mp._core import checks

StackedSpec = Mapping[str, int | Sequence[int]] | None
Axes = tuple[int, ...]


def _is_spec(x: Any) -> bool:
    if isinstance(x, (tuple, list)):
        return all(type(axis) is int for axis in x)
    return type(x) is int and x >= 0


def checked(stacked: StackedSpec) -> dict[str, Axes]:
    wanted = "a number of leading axes, or a tuple of axes"
    given = checks.patterns("stacked", stacked, _is_spec, wanted)
    return {key: tuple(range(x) if isinstance(x, int) else x) for key, x in given.items()}


def axes_of(stacked: Mapping[str, Axes], shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Axes]:
    """The axes of each leaf that count layers or experts, in ascending order."""
    found: dict[str, Axes] = dict.fromkeys(shapes, ())
    lengths: dict[str, dict[Axes, str]] = collections.defaultdict(dict)
    for path, pattern in checks.first_matches("stacked", stacked, shapes).items():
        shape, given = shapes[path], stacked[pattern]
        axes = {axis % len(shape) for axis in given if -len(shape) <= axis < len(shape)}
        if len(axes) != len(given):
            raise ValueError(
                f"stacked gives {path!r} the axes {given}, but its shape is {shape}. Narrow the "
                f"pattern {pattern!r}, or put an entry before it."
            )
        found[path] = tuple(sorted(axes))
        lengths[pattern].setdefault(tuple(shape[axis] for axis in given), path)
    for pattern, paths in lengths.items():
        if len(paths) > 1:
            first, second, *_ = (f"{path!r} {shapes[path]}" for path in paths.values())
            raise ValueError(
                f"stacked takes the axes {stacked[pattern]} of {first} and {second} for layers, "
                f"but their lengths differ. Name the right axes, as in {{{pattern!r}: (1,)}} for "
                "the second, or give stacks of different depths a pattern each."
            )
    return found


def without(shape: Sequence[int], axes: Axes) -> tuple[int, ...]:
    """The shape of one layer."""
    return tuple(length for axis, length in enumerate(shape) if axis not in axes)
