"""Matching the parameters that a user passes with the paths in a state."""

from collections.abc import Mapping

from optax_mp._core.trees import PyTree, flatten, is_hole

_FLOAT8_SCALES = "_overwrite_with_gradient"


def optimized_part(state: PyTree, params: PyTree) -> PyTree:
    """The part of `params` that `state` was made for.

    Beside the scales of float8 layers, Flax's `TrainState` optimizes `params["params"]` alone.
    """
    nodes = flatten(state)[0]
    has_scales = isinstance(params, Mapping) and {_FLOAT8_SCALES, "params"} <= set(params)
    if has_scales and not any(_FLOAT8_SCALES in path for path in nodes):
        params = params["params"]
    _refuse_ambiguous_paths([path for path, x in nodes.items() if is_hole(x)], params)
    return params


def with_optimized_part(params: PyTree, part: PyTree, new_part: PyTree) -> PyTree:
    """`params`, with `new_part` where `optimized_part` found `part`."""
    return new_part if part is params else type(params)({**params, "params": new_part})


def _refuse_ambiguous_paths(holes: list[str], params: PyTree) -> None:
    """Two leaves that spell one path are told apart by their order, which a mask can hide."""
    paths = flatten(params)[0]
    for path in (path for path in paths if f"{path}'" in paths):
        names = path.split("/")
        parents = tuple("/" + "/".join(names[:end]) for end in range(1, len(names)))
        if any(hole.endswith(parents) for hole in holes):
            raise ValueError(
                f"Two leaves have the path {path!r}, and under optax.partition or optax.masked the "
                "state doesn't tell which one it holds. Rename the key that has a '/' in it."
            )
