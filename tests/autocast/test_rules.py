"""Computations that 16 bits would spoil, as people write them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import optax_mp as omp
from benchmarks import tf32
from optax_mp._core.platforms import simulated_platform
from tests.autocast.test_autocast import NESTS, W, X, layer, shard_mapped, with_jvp, with_vjp
from tests.helpers import arr, bf16, distance, each_value, f16, f32, rounding_jit

RNG = np.random.default_rng(0)  # for the constants below


def rules(fn, *args, **options):
    return [x.rule for x in omp.precision_report(omp.autocast(fn, **options), *args).products]


def exact(*shape):
    """Random float32 values that bfloat16 holds exactly."""
    return arr(np.random.default_rng(shape).normal(size=shape), bf16).astype(f32)


def rotary(rates):
    return jnp.cos(rates[:, None] @ jnp.arange(4096.0)[None])


def displacement(affine):
    grid = jnp.stack([jnp.arange(2000.0), jnp.arange(2000.0) % 500, jnp.ones(2000)], 1)
    return grid @ affine - grid[:, :2]


def dice(masks):
    overlap = jnp.einsum("bn,bn->b", masks, masks[::-1])
    return 1 - 2 * overlap / (2 * masks.sum(1))


def local_variance(image):
    window = jnp.exp(-((jnp.arange(11.0) - 5) ** 2) / 4.5)
    kernel = jnp.tile(jnp.outer(window, window) / window.sum() ** 2, (3, 1, 1, 1))

    def blur(x):
        return lax.conv_general_dilated(x, kernel, (1, 1), "VALID", feature_group_count=3)

    return blur(image * image) - blur(image) ** 2


IN_FLOAT32 = {
    rotary: (10000.0 ** -np.linspace(0, 1, 32), "thin"),
    displacement: ([[1.001, 0.002], [-0.001, 0.999], [0.3, -0.2]], "thin"),
    dice: (RNG.uniform(0.9, 1, (2, 512 * 512)), "thin"),
    local_variance: (RNG.normal(0.8, 0.02, (1, 3, 32, 32)), "thin"),
}


@pytest.mark.parametrize(("fn", "dtype"), each_value(IN_FLOAT32, [bf16, f16]))
def test_positions_coordinates_and_statistics_are_float32s(fn, dtype):
    x, rule = arr(IN_FLOAT32[fn][0]), IN_FLOAT32[fn][1]

    @functools.partial(rounding_jit, static_argnums=0)
    def both(fn, x):
        value, pull_back = jax.vjp(fn, x)
        return value, pull_back(jnp.ones_like(value))

    exact = both(fn, x)
    for actual, expected in zip(both(omp.autocast(fn, dtype), x), exact):
        assert distance(actual, expected) < 1e-6
    assert set(rules(fn, x)) == {rule}
    spoilt = rounding_jit(omp.autocast(fn, lower=".*"))(x)
    assert distance(spoilt, exact[0]) > 1e-3


@pytest.mark.parametrize(
    ("rows", "terms", "columns", "rule"),
    [
        (64, 15, 64, "thin"),
        (64, 16, 64, "last"),
        (15, 64, 15, "thin"),
        (1, 64, 16, "last"),
        (16, 64, 1, "last"),
    ],
)
def test_where_thin_ends(rows, terms, columns, rule):
    left, right = jnp.ones((32, rows, terms)), jnp.ones((32, terms, columns))
    assert rules(jnp.matmul, left, right) == [rule]
    assert rules(lax.ragged_dot, left[0], right, jnp.zeros(32, int)) == [rule]


def test_a_symbolic_size_counts_as_large():
    shape = jax.export.symbolic_shape("b, 32")
    cast, w = jax.jit(omp.autocast(jnp.dot)), jnp.ones((32, 4))
    exported = jax.export.export(cast)(jax.ShapeDtypeStruct(shape, f32), w)
    assert (exported.call(jnp.full((2, 32), 1.001), w) == 32).all()


@pytest.mark.filterwarnings("ignore:autocast leaves")
def test_a_convolution_is_a_layer_from_16_channels_on_if_its_kernel_is_variable():
    def depthwise(x, kernel):
        return lax.conv_general_dilated(
            x, 2 * kernel, (1, 1), "SAME", feature_group_count=len(kernel)
        )

    x, kernel = jnp.ones((1, 16, 8, 8)), jnp.ones((16, 1, 3, 3))
    assert rules(jax.jit(depthwise), x, kernel) == ["last"]
    assert rules(depthwise, x[:, :15], kernel[:15]) == ["thin"]
    assert rules(lambda x: jax.jit(depthwise)(x, kernel), x) == ["constant operand"]


@pytest.mark.parametrize(
    ("taps", "after", "rule", "precision"),
    [
        (7, jnp.tanh, "stem", "HIGH"),
        (2, jnp.tanh, "thin", "HIGHEST"),
        (7, jnp.cos, "thin", "HIGHEST"),
    ],
)
@pytest.mark.usefixtures("on_a_cpu")
def test_a_gpus_stem_asks_for_tf32_unless_it_is_short_or_makes_angles(taps, after, rule, precision):
    def loss(kernel, images):
        return after(lax.conv(images, kernel, (1, 1), "SAME")).sum()

    arguments = exact(64, 3, taps, taps), exact(2, 3, 16, 16)
    assert rules(loss, *arguments) == [rule]
    with simulated_platform("gpu"):
        text = jax.jit(jax.value_and_grad(omp.autocast(loss))).lower(*arguments).as_text()
    assert text.count(f"precision {precision}>") == 4  # two operands, of it and of its gradient


@pytest.mark.parametrize(("dtype", "layout"), [(f32, "NHWC"), (bf16, "NCHW")])
def test_tf32_costs_a_stems_result_nothing_and_its_derivatives_little(dtype, layout):
    def stem(kernel, images):
        numbers = layout, "HWIO", layout
        return lax.conv_general_dilated(images, kernel, (2, 2), "SAME", dimension_numbers=numbers)

    kernel, images = arr(RNG.normal(size=(4, 4, 3, 16)), dtype), arr(RNG.normal(size=(2, 3, 3, 3)))
    expected, pull_back = jax.vjp(stem, kernel.astype(f32), images)
    with tf32.as_on_a_gpu():
        actual, ours = jax.vjp(omp.autocast(stem), kernel, images)
        assert 1e-5 < distance(ours(expected)[1], pull_back(expected)[1]) < 1e-3
    assert distance(actual, expected) < 1e-6


def test_a_router_picks_float32s_experts():
    def route(x, w):
        return lax.top_k(jax.nn.sigmoid(x @ w / 16), 8)[1]

    x, w = exact(256, 64), exact(64, 128)
    np.testing.assert_array_equal(rounding_jit(omp.autocast(route))(x, w), route(x, w))
    assert (rounding_jit(omp.autocast(route, lower=".*"))(x, w) != route(x, w)).any()


def test_logits_reach_their_softmax_unrounded_and_their_derivatives_have_16_bits():
    def log_probabilities(x, w):
        return jax.nn.log_softmax(jnp.dot(x, w, preferred_element_type=f32))

    x, w = exact(32, 256), exact(256, 512)
    cast, expected = omp.autocast(log_probabilities), log_probabilities(x, w)
    assert jnp.abs(rounding_jit(cast)(x, w) - expected).max() < 1e-3
    rounded = rounding_jit(omp.autocast(log_probabilities, lower=".*"))(x, w)
    assert jnp.abs(rounded - expected).max() > 0.1  # so the test can see a rounded result

    def gradient(fn):
        return jax.grad(lambda x, w: fn(x, w)[:, 0].sum(), (0, 1))

    report = omp.precision_report(gradient(cast), x, w)
    low = "bfloat16"
    assert [p.dtypes for p in report.products] == [(low, low, "float32")] + [(low, low, low)] * 2
    assert distance(gradient(cast)(x, w), gradient(log_probabilities)(x, w)) < 5e-3
    assert distance(*(jax.jvp(f, (x, w), (x, w))[1] for f in (cast, log_probabilities))) < 5e-3


def test_attention_scores_may_pass_float16s_range():
    heads, values = jnp.full((1, 16, 2, 64), 40.0), exact(1, 16, 2, 64)
    actual = rounding_jit(omp.autocast(jax.nn.dot_product_attention, f16))(heads, heads, values)
    assert distance(actual, jax.nn.dot_product_attention(heads, heads, values)) < 1e-3


def pooled(y):
    return lax.reduce_window(y, -jnp.inf, lax.max, (2, 2), (2, 2), "VALID")


@pytest.mark.parametrize(
    ("use", "is_choice"),
    [
        *((use, True) for use in (jnp.max, jnp.min, jnp.argmax, jnp.argmin, jnp.sort, jnp.argsort)),
        (jax.nn.softmax, True),
        (lambda y: lax.approx_max_k(y, 2), True),
        (lambda y: jax.nn.logsumexp(jnp.where(y > 0, 50 * jnp.tanh(y.T.T), 0)[::2]), True),
        (jax.nn.relu, False),
        (pooled, False),
        (lambda y: pooled(y).max(), True),
        (lambda y: y.sum(0).argmax(), True),
        (lambda y: lax.sort((X, y), num_keys=1), False),
    ],
)
def test_what_counts_as_a_choice(use, is_choice):
    assert rules(lambda x, w: use(x @ w), X, W) == ["softmax or top-k" if is_choice else "last"]


def test_another_product_lies_between():
    assert rules(lambda x, w: (layer(x, w) @ w).max(), X, W) == ["layer", "softmax or top-k"]


THROUGH = {name: NESTS[name] for name in NESTS if name not in ("scan", "twice")}
THROUGH["shard_map"] = shard_mapped
THROUGH["scan"] = lambda fn: lambda x, w: lax.scan(lambda _, x: (0, fn(x, w)), 0, x[None])[1][0]


@pytest.mark.parametrize("nest", THROUGH.values(), ids=THROUGH)
def test_the_rules_see_into_and_out_of_inner_programs(nest):
    def choice_outside(x, w):
        return jax.nn.softmax(nest(layer)(x, w))

    def choice_inside(x, w):
        return nest(lambda y, _: jax.nn.softmax(y))(x @ w, w)

    for fn in (choice_outside, choice_inside):
        assert rules(fn, X, W) == ["softmax or top-k"]
        value_and_grad = jax.value_and_grad(lambda w, fn=fn: omp.autocast(fn)(X, w)[0, 0])
        forward = omp.precision_report(value_and_grad, W).products[0]
        assert forward.dtypes == ("bfloat16", "bfloat16", "float32")


def test_a_choice_in_the_loops_next_step():
    def scanned(x, w):
        return lax.scan(lambda x, _: (x @ w, x.argmax()), x, length=2)[1]

    def tested(x, w):
        return lax.while_loop(lambda x: x.max() < 9, lambda x: x @ w, x)

    assert rules(scanned, X, W) == rules(tested, X, W) == ["softmax or top-k"]


def test_one_program_is_treated_by_where_it_is_called():
    shared = jax.jit(layer)
    found = rules(lambda x, w: shared(x, w) + shared(x, w).max() + shared(x, w), X, W)
    assert found == ["last", "softmax or top-k", "last"]


@jax.custom_vjp
def handwritten(x, w):
    return x @ w


handwritten.defvjp(lambda x, w: (x @ w, (x, w)), lambda saved, g: (g @ saved[1].T, saved[0].T @ g))


@pytest.mark.parametrize("product", [jnp.dot, with_jvp(jnp.dot), with_vjp(jnp.dot), handwritten])
def test_a_thin_products_derivatives_are_float32_wherever_they_are_taken(product):
    def loss(x, w):
        return jnp.tanh(product(x, w)).sum()

    args = X[:, :3], W[:3]
    expected = jax.grad(loss, (0, 1))(*args)
    assert distance(jax.grad(omp.autocast(loss), (0, 1))(*args), expected) < 1e-6
    if product is not handwritten:  # once it is inlined, nothing ties its lines to the function
        assert distance(omp.autocast(jax.grad(loss, (0, 1)))(*args), expected) < 1e-6


UNEVEN = 256, *[1] * 8, 256  # from either end, a sum in bfloat16 loses the ones


@pytest.mark.parametrize(
    "product",
    [
        jnp.dot,
        lambda x, w: x @ w.T,
        lambda x, w: jax.jit(jnp.dot)(x, w.reshape(-1).reshape(w.shape)),
        jax.checkpoint(jnp.dot),
    ],
)
def test_a_shared_weights_gradient_is_summed_in_float32(product):
    def unrolled(w, x):
        return sum(factor * product(x, w).sum() for factor in UNEVEN)

    gradient = jax.grad(omp.autocast(unrolled))(jnp.ones((16, 16), bf16), jnp.ones((1, 16)))
    assert (gradient == 520).all()


def test_a_shared_results_gradient_is_summed_in_float32():
    def unrolled(x, w):
        hidden = x @ w
        return sum(factor * (hidden @ w).sum() for factor in UNEVEN)

    assert (jax.grad(omp.autocast(unrolled))(jnp.ones((2, 16)), jnp.eye(16)) == 520).all()


FROZEN = W.astype(bf16)


@pytest.mark.parametrize("fn", [lambda x, w: x @ FROZEN, lambda x, w: x.astype(bf16) @ w])
def test_mixed_operands_are_lowered(fn):
    cast = omp.autocast(fn)
    assert omp.precision_report(jax.grad(lambda *a: cast(*a).sum(), (0, 1)), X, W).share(f32) == 0
    assert cast(X, W).dtype == f32
    assert distance(cast(X, W), fn(X, W)) < 5e-3


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: lax.conv(x, jnp.ones((2, 2, 1, 1), bf16), (1, 1), "SAME"),
        lambda x: lax.dynamic_update_slice(x, x.astype(bf16), (0, 0, 0, 0)),
        lambda x: lax.scan(lambda x, _: (x.astype(bf16), None), x, length=2),
    ],
)
def test_a_clash_of_dtypes_that_autocast_causes_is_explained(fn):
    with pytest.raises(TypeError, match="as an argument too"):
        omp.autocast(fn)(jnp.ones((1, 2, 4, 4), bf16))
    with pytest.raises(TypeError) as own_fault:
        omp.autocast(fn)(jnp.ones((1, 2, 4, 4), f16))
    assert not any("argument too" in x for x in getattr(own_fault.value, "__notes__", ()))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(
    "cast",
    [
        omp.autocast(omp.keep_float32(jnp.dot)),
        omp.autocast(omp.keep_float32(handwritten)),
        omp.autocast(jnp.dot, keep=".*"),
        omp.autocast(omp.autocast(jnp.dot, f32)),
        omp.autocast(lambda x, w: x[:, :3] @ w[:3]),
    ],
)
def test_float32_products_ask_an_accelerator_for_all_their_bits(cast, platform):
    step = jax.jit(jax.value_and_grad(lambda x, w: cast(x, w).sum(), (0, 1)))
    text = step.trace(X, W).lower(lowering_platforms=(platform,)).as_text()
    assert text.count("dot_general") == text.count("[HIGHEST, HIGHEST]") == 3
    assert "bf16" not in text
