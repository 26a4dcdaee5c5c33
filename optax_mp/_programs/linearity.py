"""Proving that a program is linear in some of its inputs, as a true backward rule is."""

from collections.abc import Collection, Sequence

from optax_mp._core.dtypes import is_floating
from optax_mp._programs import constants, jaxprs
from optax_mp._programs.graph import Call, Value

# Linear in all their floating operands together, and so not if one of those is a constant.
_SUMS = jaxprs.VIEWS - {"stop_gradient"} | {
    *("add", "add_any", "sub", "neg", "select_n", "concatenate", "stack", "pad", "tile"),
    *("reduce_sum", "cumsum", "gather", "scatter", "scatter-add", "dynamic_update_slice"),
    *("psum", "psum_invariant", "real", "imag", "conj", "complex"),
}
# Linear in any one of these operands.
_PRODUCTS = {"mul": (0, 1), "dot_general": (0, 1), "div": (0,)}


def _is_linear(value: Value, linear: Collection[Value]) -> bool:
    if value.name in _PRODUCTS:
        sides = [side for side, x in enumerate(value.sources) if x in linear]
        return len(sides) == 1 and sides[0] in _PRODUCTS[value.name]
    terms = (x for x in value.sources if is_floating(x.dtype))
    is_sum = value.name in _SUMS and is_floating(value.dtype)
    return is_sum and all(x in linear or constants.is_zero(x) for x in terms)


def is_linear(call: Call, inputs: Sequence[Value], results: Sequence[Value]) -> bool:
    """Whether the program is proved linear. A clip isn't linear, and nor is adding a constant."""
    linear, dependent = set(inputs), set(inputs)
    for node in call.nodes:
        if not dependent.isdisjoint(node.operands):
            is_sound = linear.issuperset(dependent.intersection(node.operands))
            dependent.update(node.results)
            linear.update(x for x in node.results if is_sound and _is_linear(x, linear))
    return all(x in linear or constants.is_zero(x) for x in results)
