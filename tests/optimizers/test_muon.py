import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax.contrib import MuonDimensionNumbers

import optax_mp as omp
from tests import reference
from tests.helpers import (
    apply,
    arr,
    distance,
    f16,
    f32,
    muon_tolerance,
    once,
    random_tree,
    run,
    stream,
)


def test_the_magnitude_does_not_matter(also_as_on_a_gpu):
    x, tx = random_tree({"x": (8, 30)})["x"], omp.muon()
    expected, _ = once(tx, x)
    for size in (1e-30, 1e-12, 1e12, 1e30):
        assert distance(run(tx, 0 * x, [x * size])[0], expected) < muon_tolerance(1e-5)
    assert distance(once(tx, (x * 300).astype(f16), x)[0], expected) < muon_tolerance(2e-3)
    np.testing.assert_array_equal(run(tx, 0 * x, [0 * x])[0], 0)


@pytest.mark.parametrize(("scale", "normuon"), [("spectral", False), ("match_adamw", True)])
def test_muon_matches_the_plain_formula(scale, normuon, also_as_on_a_gpu):
    params = random_tree({"wide": (5, 20), "tall": (20, 5), "square": (9, 9), "bias": (4,)})
    gradients, rest = stream(params, 4), {"bias": params["bias"]}
    tx = omp.muon(optax.constant_schedule(0.5), weight_decay=0.1, scale=scale, normuon=normuon)
    actual, _ = run(tx, params, gradients)
    for key in ("wide", "tall", "square"):
        expected = reference.muon(
            params[key], [g[key] for g in gradients], 0.5, 0.1, scale, normuon
        )
        assert distance(actual[key], expected) < muon_tolerance(1e-5)
    adam = reference.AdamW(rest, 0.5 * (0.015 if scale == "spectral" else 1), decay=0)
    for grads in gradients:
        adam.step({"bias": grads["bias"]})
    assert distance(actual["bias"], adam.weights) < 2e-5


def test_matches_optax_without_nesterov(also_as_on_a_gpu):
    params = random_tree({"wide": (7, 33), "tall": (33, 7), "folded": (3, 4, 2, 5)})
    numbers = dict.fromkeys(params, MuonDimensionNumbers()) | {
        "folded": MuonDimensionNumbers((3, 0), 1)
    }
    ours = omp.muon(1.0, nesterov=False, route=numbers)
    theirs = optax.contrib.muon(1.0, nesterov=False, muon_weight_dimension_numbers=numbers)
    chex.assert_trees_all_close(
        *(run(tx, params, stream(params, 3))[0] for tx in (ours, theirs)),
        atol=muon_tolerance(1e-4, 2e-2),
    )


@pytest.mark.parametrize("normuon", [False, True])
def test_reaches_a_complex_target(normuon):
    target = {"kernel": jnp.array([[2j, -1, 0], [1 - 1j, 0.5, 3]]), "bias": jnp.array([1j, -2])}
    tx = omp.muon(optax.cosine_decay_schedule(0.1, 600), scale="match_adamw", normuon=normuon)

    def step(carry, _):
        return apply(tx, *carry, optax.tree.sub(carry[0], target)), None

    start = optax.tree.zeros_like(target)
    (end, _), _ = jax.lax.scan(step, (start, tx.init(start)), length=600)
    chex.assert_trees_all_close(end, target, atol=0.01)


def test_links_leave_vectors_alone_and_adamw_can_be_replaced(also_as_on_a_gpu):
    grads = random_tree({"vector": (3,), "stack": (2, 3, 6)})
    updates, _ = once(omp.orthogonalize(), grads)
    np.testing.assert_array_equal(updates["vector"], grads["vector"])
    assert distance(
        updates["stack"][1], reference.newton_schulz(grads["stack"][1])
    ) < muon_tolerance(1e-5)
    updates, _ = once(omp.muon(adamw=optax.sgd(2.0), route={"stack": "muon"}), grads)
    np.testing.assert_array_equal(updates["vector"], -2 * grads["vector"])


def test_products_name_their_precision_and_do_not_multiply_with_depth():
    def products(depth, platform):
        grads, tx = [jnp.ones((8, 32))] * depth, omp.orthogonalize(dtype=f32)
        exported = jax.export.export(
            jax.jit(functools.partial(tx.update, state=())), platforms=[platform]
        )
        return [
            line
            for line in exported(grads).mlir_module().splitlines()
            if "stablehlo.dot_general" in line
        ]

    assert len(products(2, "cpu")) == len(products(12, "cpu"))
    assert len(products(2, "cuda")) == len(products(12, "cuda"))
    assert {"HIGHEST" in line for line in products(2, "tpu")} == {True}


def routes(shapes, route=None):
    params = {path: jax.ShapeDtypeStruct(shape, f32) for path, shape in shapes.items()}
    return [str(r) for r in map(omp.muon_routes(params, route).get, shapes)]


@pytest.mark.parametrize(
    ("path", "shape", "expected"),
    [
        *(
            (f"model/{name}/kernel", (8, 4), "adamw")
            for name in ("wte", "wpe", "lm_head", "head", "classifier", "logits")
        ),
        ("Embed_0/embedding", (8, 4), "adamw"),
        ("pos_embed", (1, 8, 4), "adamw"),
        ("attn/query/bias", (2, 4), "adamw"),
        ("layers/norm/scale", (2, 3, 4), "adamw"),
        ("multi_head_attention/proj/kernel", (8, 4), "muon 8×4"),
        ("attn/value/kernel", (8, 2, 3), "muon 8×6"),
        ("attn/out/kernel", (2, 3, 8), "muon 6×8"),
        ("Conv_0/kernel", (3, 3, 2, 8), "muon 18×8"),
        ("convs/0/kernel", (5, 2, 8), "muon 10×8"),
    ],
)
def test_default_routes(path, shape, expected):
    assert routes({path: shape}) == [expected]


@pytest.mark.parametrize(
    "shapes",
    [
        {"experts/kernel": (2, 4, 8)},
        {"mlp/out/kernel": (2, 4, 8)},
        {"attn/query/kernel": (2, 8, 8), "attn/out/kernel": (2, 8, 8)},
        {"attn/query/kernel": (3, 8, 2, 4)},
        {"conv/weight": (8, 2, 3, 3)},
    ],
)
def test_an_unclear_leaf_is_refused(shapes):
    with pytest.raises(ValueError, match=rf"route=\{{'\^({'|'.join(shapes)})\$': 'muon'\}}"):
        routes(shapes)


def test_the_first_matching_route_wins():
    shapes = {"a/experts": (2, 4, 8), "a/head": (4, 8), "b": (4, 8)}
    assert routes(shapes, {"^b": "adamw", ".": "muon"}) == [
        "muon 4×8, 2 of them",
        "muon 4×8",
        "adamw",
    ]
    with pytest.raises(ValueError, match="'typo', which matches no leaf"):
        routes(shapes, {"typo": "muon"})
    for axes in [(0, 0), (0, 5), ((), 1)]:
        with pytest.raises(ValueError, match="does not make a matrix"):
            routes(shapes, {"experts": MuonDimensionNumbers(*axes)})


@pytest.mark.parametrize("route", [None, {"kernel": "muon"}])
def test_scanned_layers_are_not_folded_together(route):
    fused = {"attention/qkv/kernel": (12, 64, 192), "attention/out/kernel": (12, 64, 64)}
    apart = {f"attn/{name}/kernel": (12, 64, 64) for name in ("query", "key", "value", "o_proj")}
    route = route or {"qkv|o_proj": "muon"}
    assert set(routes(apart, route)) == {routes(fused, route)[1]} == {"muon 64×64, 12 of them"}
    heads = {"attn/query/kernel": (64, 4, 16), "attn/o_proj/kernel": (4, 16, 64)}
    assert routes(heads, route)[0] == "muon 64×64"


def test_stacked_leaves_are_judged_by_what_is_left():
    shapes = {
        "l/attn/query/kernel": (3, 8, 2, 4),
        "l/attn/out/kernel": (3, 2, 4, 8),
        "l/ln/weight": (3, 8),
    }
    shapes |= {"l/experts/up/kernel": (3, 5, 8, 16), "l/experts/up/b": (3, 5, 16)}
    params = {path: jax.ShapeDtypeStruct(shape, f32) for path, shape in shapes.items()}
    found = omp.muon_routes(params, stacked={"experts": 2, "^l/": 1})
    expected = ["muon 8×8, 3 of them"] * 2 + ["adamw", "muon 8×16, 15 of them", "adamw"]
    assert [str(found[path]) for path in shapes] == expected


@pytest.mark.parametrize("normuon", [False, True])
@pytest.mark.parametrize(("parts", "edges"), [(2, [12]), ((16, 4, 4), [16, 20])])
def test_split_pieces_step_as_matrices_of_their_own(parts, edges, normuon, also_as_on_a_gpu):
    params = random_tree({"qkv": (6, 24)})
    gradients = stream(params, 2)
    whole = [np.split(np.asarray(tree["qkv"]), edges, 1) for tree in (params, *gradients)]
    expected = np.hstack([reference.muon(w, g, 0.5, normuon=normuon) for w, *g in zip(*whole)])
    options = dict(normuon=normuon, split={"qkv": parts})
    assert distance(run(omp.muon(0.5, **options), params, gradients)[0], expected) < muon_tolerance(
        2e-5
    )
    params, *gradients = jax.tree.map(jnp.transpose, [params, *gradients])
    actual, _ = run(omp.muon(0.5, kernel_order="out_in", **options), params, gradients)
    assert distance(actual, expected.T) < muon_tolerance(2e-5)


def test_sizes_of_pieces_may_count_heads_or_elements():
    params = {"attn/query/kernel": jax.ShapeDtypeStruct((8, 6, 4), f32)}
    for parts in [(4, 2), (16, 8)]:
        assert str(*omp.muon_routes(params, split={"query": parts}).values()) == "muon 8×16 + 8×8"
    with pytest.raises(ValueError, match="split can't cut"):
        omp.muon_routes(params, split={"query": (18, 6)})


@pytest.mark.parametrize(
    "mask", [dict(a=True, b=False, c=True), lambda p: {k: k != "b" for k in p}]
)
def test_cautious_and_masked_decay(mask):
    params = random_tree({"a": (4, 6), "b": (4, 6), "c": (3,)})
    (grads,) = stream(params, 1)
    plain, _ = once(omp.muon(1.0), grads, params)
    actual, _ = once(
        omp.muon(1.0, weight_decay=0.5, cautious=True, weight_decay_mask=mask), grads, params
    )
    decay = 0.5 * params["a"] * (plain["a"] * params["a"] <= 0)
    chex.assert_trees_all_close(actual, plain | {"a": plain["a"] - decay}, atol=1e-6)


def test_with_eps_a_matrix_whose_gradient_fades_comes_to_rest(also_as_on_a_gpu):
    x = random_tree({"x": (4, 6)})["x"]

    def sizes(tx):
        step = lambda state, grads: tx.update(grads, state, x)[::-1]  # noqa: E731
        gradients = jnp.full((600, 4, 6), 1e-20).at[0].set(x)
        return np.abs(jax.lax.scan(step, tx.init(x), gradients)[1]).max((1, 2))

    with_eps, without = sizes(omp.muon(1.0, eps=1e-8)), sizes(omp.muon(1.0))
    np.testing.assert_allclose(with_eps[:100], without[:100], rtol=muon_tolerance(1e-3, 2e-2))
    assert with_eps[-1] < 0.01 < 0.3 < without[-1]


def test_the_recipe_for_optaxs_adamw_gives_its_step():
    params, rest = {"bias": arr([1, 2])}, omp.adamw(0.02, weight_decay=0.0, nesterov=True)
    steps = (once(tx, params)[0] for tx in (omp.muon(0.02, adamw=rest), optax.contrib.muon(0.02)))
    chex.assert_trees_all_close(*steps, rtol=1e-5)


@pytest.mark.parametrize("options", [{}, {"normuon": True, "split": {"experts": 2}}])
def test_a_matrix_without_a_gradient_takes_no_step_but_its_decay(options):
    tx = omp.muon(0.5, weight_decay=0.25, stacked={"experts": 1}, **options)
    start = random_tree({"experts": (2, 4, 6)})
    params, state = run(tx, start, stream(start, 10))
    grads = {"experts": start["experts"].at[0].set(0)}
    rest = tx.update(grads, state, params)[0]["experts"] + params["experts"] / 8
    assert not rest[0].any()
    assert rest[1].all()
