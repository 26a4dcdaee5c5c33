"""Random nests of optax's combinators around and inside the wrapper: right, or refused."""

import re

import chex
import jax
import numpy as np
import optax
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import optax_mp as omp
from optax_mp._core.platforms import simulated_platform
from tests import reference, toys
from tests.helpers import INF, NAN, assert_same_bits, bf16, f32, filled, random_tree, run, stream

PARAMS = random_tree({"a": (3,), "b": (2,)}, bf16)
SCALE = 8.0


LINKS = st.sampled_from(
    [
        *[("scale", -0.5), ("scale", 0.25), ("clip", 0.5), ("optax.clip", 0.5)],
        *[("injected", -0.25), ("trace", 0.5), ("schedule", 0.5), ("decay", 0.5), ("frozen", 0)],
    ]
)
PAIRS = st.sampled_from(["chain", "named_chain", "partition"])
AROUND = st.sampled_from(["masked", "inject", "inject16", "steps", "finite", "always", "extra"])


def nests(children):
    return st.tuples(PAIRS, children, children) | st.tuples(st.just("masked"), children)


def around(wrapper):
    """A nest with the wrapper somewhere in it."""
    beside = LINKS | st.tuples(st.just("masked"), LINKS)
    return st.one_of(
        st.tuples(PAIRS, wrapper, beside),
        st.tuples(PAIRS, beside, wrapper),
        st.tuples(AROUND, wrapper),
    )


INNER = st.recursive(LINKS, nests, max_leaves=3)
MASTERED = st.tuples(st.just("master"), INNER)
WRAPPERS = st.one_of(
    st.tuples(st.sampled_from(["static", "dynamic"]), INNER),
    st.tuples(st.just("behind"), MASTERED | around(MASTERED)),
    st.tuples(st.just("behind"), st.tuples(st.just("partition"), MASTERED, around(MASTERED))),
)
DESIGNS = WRAPPERS | around(WRAPPERS) | around(around(WRAPPERS))


def only_a(tree):
    return {key: jax.tree.map(lambda _, key=key: key == "a", x) for key, x in tree.items()}


OF_A_NUMBER = {
    "scale": optax.scale,
    "clip": omp.clip_by_value,
    "optax.clip": optax.clip,
    "injected": optax.inject_hyperparams(optax.scale, hyperparam_dtype=f32),
    "trace": lambda decay: optax.trace(decay, accumulator_dtype=f32),
    "schedule": lambda factor: optax.scale_by_schedule(lambda count: factor**count),
    "decay": optax.add_decayed_weights,
    "frozen": lambda _: optax.set_to_zero(),
}


def build(design):
    kind, *parts = design
    if kind in OF_A_NUMBER:
        return OF_A_NUMBER[kind](*parts)
    links, inject = list(map(build, parts)), optax.inject_hyperparams
    dynamic = omp.dynamic_loss_scale(SCALE, backoff_factor=1)
    return {
        "chain": lambda: optax.chain(*links),
        "named_chain": lambda: optax.named_chain(*zip("yx", links)),
        "partition": lambda: optax.partition(dict(zip([True, False], links)), only_a),
        "masked": lambda: optax.masked(*links, only_a),
        "inject": lambda: inject(lambda unused: links[0], hyperparam_dtype=f32)(1.0),
        "inject16": lambda: inject(lambda unused: links[0])(1.0),
        "steps": lambda: optax.MultiSteps(*links, 1).gradient_transformation(),
        "finite": lambda: optax.apply_if_finite(*links, 9),
        "always": lambda: optax.conditionally_transform(*links, lambda step: step >= 0),
        "extra": lambda: optax.with_extra_args_support(*links),
        "master": lambda: omp.fp32_master(*links),
        "behind": lambda: optax.chain(dynamic, *links),
        "static": lambda: omp.mixed_precision(*links, loss_scale=omp.static_loss_scale(SCALE)),
        "dynamic": lambda: omp.mixed_precision(*links, loss_scale=dynamic),
    }[kind]()


def meant(design, key, grad, weight, memory, place=()):
    """The update that the user means for one leaf: the same nest, on true gradients."""
    kind, *parts = design
    if kind == "trace":
        memory[key, place] = grad + parts[0] * memory.get((key, place), 0)
        return memory[key, place]
    if kind == "schedule":
        memory[key, place] = memory.get((key, place), -1) + 1
        return grad * parts[0] ** memory[key, place]
    if kind in ("scale", "injected"):
        return grad * parts[0]
    if kind in ("clip", "optax.clip"):
        return np.clip(grad, -parts[0], parts[0])
    if kind in ("decay", "frozen"):
        return grad + parts[0] * weight if kind == "decay" else np.zeros_like(grad)
    taken = {"partition": [int(key != "a")], "masked": [0] * (key == "a")}
    for index in taken.get(kind, range(len(parts))):
        grad = meant(parts[index], key, grad, weight, memory, (*place, index))
    return grad


def in_float64(design, gradients):
    """A step is skipped if a NaN reaches an update or a state."""
    weights, memory = reference.wide(PARAMS), {}
    for grads in map(reference.wide, gradients):
        after = dict(memory)
        moved = {k: x + meant(design, k, grads[k], x, after) for k, x in weights.items()}
        if all(np.isfinite(x).all() for x in (*moved.values(), *after.values())):
            weights, memory = moved, after
    return weights


SGD = ("scale", -0.5)
WITH_MOMENTUM = ("chain", ("trace", 0.5), ("master", SGD))


@settings(max_examples=150)
@given(DESIGNS)
@example(("named_chain", ("static", SGD), ("scale", 0.25)))
@example(("chain", ("masked", ("static", SGD)), ("scale", 0.25)))
@example(("masked", ("static", SGD)))
@example(("chain", ("optax.clip", 0.5), ("static", SGD)))
@example(("chain", ("masked", ("decay", 0.5)), ("dynamic", SGD)))
@example(("partition", ("dynamic", SGD), SGD))
@example(("partition", ("dynamic", SGD), ("frozen", 0)))
@example(("behind", ("partition", WITH_MOMENTUM, WITH_MOMENTUM)))
def test_a_nest_matches_float64_or_its_own_update_refuses_it(design):
    tx, true = build(design), omp.cast(stream(PARAMS, 3), f32)
    true[1] = filled(true[1], NAN)
    # A decay outside the wrapper sees rounded weights, and behind a scaler some have no master.
    start = omp.cast(PARAMS, f32) if re.search("decay|behind", str(design)) else PARAMS
    try:
        params, state = run(tx, start, [optax.tree.scale(SCALE, grads) for grads in true])
    except ValueError as error:
        assert design[0] not in ("static", "dynamic")  # whatever is inside these is in order
        assert re.search("mixed_precision|optax.freeze|wrapper", str(error))  # noqa: PT017
        return
    # Only optax's own optimizer behind a bare scaler steps on zeros, and `stats` then says so.
    if not omp.stats(run(tx, start, true[1:2])[1])["skipped"]:
        assert "behind" in str(design) or "frozen" in str(design)
        true[1] = filled(true[1], 0)
    masters = omp.master_params(state, params)
    chex.assert_trees_all_close(masters, in_float64(design, true), atol=1e-5)


def editing(inner, before, after):
    """`inner`, behind a transformation that scales its floating state before or after the call."""

    def edited(state, factor):
        if factor is None:
            return state
        return jax.tree.map(lambda x: x * factor if x.dtype in (f32, bf16) else x, state)

    def update(grads, state, params):
        updates, state = inner.update(grads, edited(state, before), params)
        return updates, edited(state, after)

    return optax.GradientTransformation(inner.init, update)


STATEFUL = st.sampled_from(
    [
        omp.adamw(0.1),
        omp.adamw(0.1, moments="int8", pack_below=0),
        omp.adamw(0.1, moments=toys.FACTORED.name, pack_below=0),
        omp.lion(0.1),
        omp.muon(0.1),
        omp.clip_spikes(warmup=1),
    ]
)
FACTORS = st.sampled_from([None, 0.5])
EDITED = st.builds(editing, STATEFUL, FACTORS, FACTORS)


@pytest.mark.parametrize("platform", ["cpu", "gpu", "tpu"])
@settings(max_examples=3)
@given(st.lists(EDITED, min_size=1, max_size=2))
@example([editing(omp.track_ema(0.5), None, 0.5)])
@example([editing(omp.adamw(0.1), 0.5, None), editing(omp.track_ema(0.5), 0.5, None)])
@example([editing(omp.lion(0.1), 0.5, None)])
def test_a_skip_undoes_every_edit_of_an_inner_state(platform, links):
    tx, start = omp.mixed_precision(optax.chain(*links)), random_tree({"a": (4, 6)}, bf16)
    with simulated_platform(platform):
        params, state = run(tx, start, stream(start, 2))
        after, skipped = run(tx, params, [filled(start, INF)], state)
    assert_same_bits((after, skipped.master_state), (params, state.master_state))
