"""Random nests of optax's combinators around and inside the wrapper: right, or refused."""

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
from tests.helpers import INF, assert_same_bits, bf16, f32, filled, random_tree, run, stream

PARAMS = random_tree({"a": (3,), "b": (2,)}, bf16)
SCALE = 8.0


def scaled(factor):
    """In a chain, as `optax.sgd` has it: bare, its state is that of a frozen group."""
    return optax.chain(optax.scale(factor))


LINKS = st.sampled_from(
    [("scale", -0.5), ("scale", 0.25), ("clip", 0.5), ("optax.clip", 0.5), ("injected", -0.25)]
)


def nests(children):
    return st.one_of(
        st.tuples(st.sampled_from(["chain", "named_chain", "partition"]), children, children),
        st.tuples(st.just("masked"), children),
    )


def around(wrapper):
    """A nest with the wrapper somewhere in it."""
    pairs = st.sampled_from(["chain", "named_chain", "partition"])
    return st.one_of(
        st.tuples(pairs, wrapper, LINKS),
        st.tuples(pairs, LINKS, wrapper),
        st.tuples(st.sampled_from(["masked", "inject", "inject16", "steps"]), wrapper),
    )


INNER = st.recursive(LINKS, nests, max_leaves=3)
WRAPPERS = st.tuples(st.just("wrap"), INNER) | st.tuples(st.just("flat"), LINKS, INNER)
DESIGNS = st.recursive(WRAPPERS, around, max_leaves=1) | around(around(WRAPPERS))


def only_a(tree):
    return {key: jax.tree.map(lambda _, key=key: key == "a", x) for key, x in tree.items()}


def build(design):
    kind, *parts = design
    if kind == "optax.clip":
        return optax.chain(optax.clip(*parts))
    if kind in ("scale", "clip", "injected"):
        link = {"scale": scaled, "clip": omp.clip_by_value}.get(kind)
        return (link or optax.inject_hyperparams(optax.scale, hyperparam_dtype=f32))(*parts)
    links, inject = list(map(build, parts)), optax.inject_hyperparams
    return {
        "chain": lambda: optax.chain(*links),
        "named_chain": lambda: optax.named_chain(*zip("yx", links)),
        "partition": lambda: optax.partition(dict(zip([True, False], links)), only_a),
        "masked": lambda: optax.masked(*links, only_a),
        "inject": lambda: inject(lambda unused: links[0], hyperparam_dtype=f32)(1.0),
        "inject16": lambda: inject(lambda unused: links[0])(1.0),
        "steps": lambda: optax.MultiSteps(*links, 1).gradient_transformation(),
        "flat": lambda: optax.chain(
            omp.dynamic_loss_scale(SCALE, backoff_factor=1), links[0], omp.fp32_master(links[1])
        ),
        "wrap": lambda: omp.mixed_precision(*links, loss_scale=omp.static_loss_scale(SCALE)),
    }[kind]()


def meant(design, key, grad):
    """The update that the user means for one leaf: the same nest, on true gradients."""
    kind, *parts = design
    if kind in ("scale", "injected"):
        return grad * parts[0]
    if kind in ("clip", "optax.clip"):
        return np.clip(grad, -parts[0], parts[0])
    if kind == "partition":
        return meant(parts[key != "a"], key, grad)
    for part in parts if kind != "masked" or key == "a" else []:
        grad = meant(part, key, grad)
    return grad


def wrapped_keys(design, keys):
    kind, *parts = design
    if kind in ("wrap", "flat"):
        return keys
    shares = {"partition": [keys & {"a"}, keys - {"a"}], "masked": [keys & {"a"}]}
    nested = zip(parts, shares.get(kind, [keys, keys]))
    return {
        key for part, share in nested if type(part) is tuple for key in wrapped_keys(part, share)
    }


@settings(max_examples=120)
@given(DESIGNS)
@example(("named_chain", ("wrap", ("scale", -0.5)), ("scale", 0.25)))
@example(("chain", ("masked", ("wrap", ("scale", -0.5))), ("scale", 0.25)))
@example(("masked", ("wrap", ("scale", -0.5))))
@example(("chain", ("optax.clip", 0.5), ("wrap", ("scale", -0.5))))
def test_a_nest_matches_float64_or_its_own_update_refuses_it(design):
    tx, true = build(design), omp.cast(stream(PARAMS, 2), f32)
    gradients = [optax.tree.scale(SCALE, grads) for grads in true]
    if wrapped_keys(design, set(PARAMS)) == set(PARAMS):
        gradients.insert(1, filled(true[0], INF))
    try:
        params, state = run(tx, PARAMS, gradients)
    except ValueError:
        assert design[0] not in ("wrap", "flat")  # whatever is inside these is in order
        with pytest.raises(ValueError, match=r"mixed_precision|optax.freeze|wrapper"):
            omp.stats(tx.init(PARAMS))
        return
    masters = omp.master_params(state, params)
    expected = reference.wide(PARAMS)
    for grads in map(reference.wide, true):
        expected = {key: x + meant(design, key, grads[key]) for key, x in expected.items()}
    chex.assert_trees_all_close(masters, expected, atol=1e-5)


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
@settings(max_examples=6)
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
