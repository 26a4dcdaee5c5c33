import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_mp as omp
from optax_mp._formats.factored import Factors
from tests.helpers import (
    INF,
    arr,
    assert_same_bits,
    bf16,
    distance,
    each_value,
    filled,
    once,
    random_tree,
    run,
    scanned,
    stream,
)

DIRECTION = omp.scale_by_adam(moments="factored")


def directions(gradients, tx=DIRECTION):
    return np.asarray(scanned(tx, arr(gradients))[1])


def in_float64(gradients, b1=0.9, b2=0.999):
    """For a stack of matrices, with a momentum that is never rounded."""
    first = rows = columns = 0
    for age, grad in enumerate(gradients, 1):
        first = b1 * first + (1 - b1) * grad
        rows = b2 * rows + (1 - b2) * np.mean(grad**2, -1, keepdims=True)
        of_rows = rows / (1 - b2**age)
        columns = b2 * columns + (1 - b2) * np.mean(grad**2 / of_rows, -2, keepdims=True)
        second = of_rows * columns / columns.mean(-1, keepdims=True)
        yield np.clip(first / (1 - b1**age) / (np.sqrt(second) + 1e-8), -3, 3)


def uneven(*shape):
    """Gradients whose layers, rows and columns each differ in size."""
    rng = np.random.default_rng(0)
    sizes = [10 ** rng.uniform(-1, 1, (n,) + (1,) * i) for i, n in enumerate(shape[:0:-1])]
    return rng.normal(0.3, 1, shape) * np.prod(np.broadcast_arrays(*sizes), 0)


def factors(state):
    (found,) = (
        x for x in jax.tree.leaves(state, lambda x: isinstance(x, Factors)) if type(x) is Factors
    )
    return found


@pytest.mark.usefixtures("each_platform")
@pytest.mark.parametrize("shape", [(64, 128), (3, 64, 128), (67, 131)])
def test_matches_float64_to_the_momentums_rounding(shape):
    gradients = uneven(30, *shape)
    actual, expected = directions(gradients), np.stack(list(in_float64(gradients)))
    assert distance(actual[0], expected[0]) < 1e-4
    assert distance(actual[-1], expected[-1]) < 0.1
    assert np.vdot(actual[-1], expected[-1]) / np.vdot(*[expected[-1]] * 2) == pytest.approx(
        1, 0.01
    )


@pytest.mark.parametrize(
    ("shape", "rows", "columns"),
    [
        ((12, 128, 256), (12, 128, 1), (12, 1, 256)),  # stacked layers
        ((2, 8, 128, 256), (2, 8, 128, 1), (2, 8, 1, 256)),  # of experts
        ((512, 8, 64), (512, 1, 1), (1, 8, 64)),  # a query kernel
        ((8, 64, 512), (8, 64, 1), (8, 1, 512)),  # an output kernel
        ((3, 3, 128, 128), (3, 3, 128, 1), (3, 3, 1, 128)),  # Flax's convolution
        ((128, 128, 3, 3), (128, 1, 1, 1), (1, 128, 3, 3)),  # PyTorch's
    ],
)
def test_the_factors_of_each_kind_of_weight(shape, rows, columns):
    found = factors(jax.eval_shape(DIRECTION.init, jax.ShapeDtypeStruct(shape, bf16)))
    assert (found.rows.shape, found.columns.shape) == (rows, columns)


@pytest.mark.parametrize("shape", [(9000,), (24, 1024), (4096, 4), (64, 64)])
def test_vectors_their_stacks_and_small_leaves_keep_plain_adam(shape):
    gradients = uneven(3, *shape)
    assert distance(directions(gradients), directions(gradients, optax.scale_by_adam())) < 1e-5


def test_no_element_steps_further_than_the_bound():
    grad = np.ones((1, 256, 256))
    grad[0, 0, :] = grad[0, :, 0] = 1e-6
    grad[0, 0, 0] = 1e-3
    found = directions(np.repeat(grad, 20, 0))
    np.testing.assert_allclose(found[:, 0, 0], 3, rtol=0.1)
    assert np.abs(found).max() <= 3


def test_the_momentum_keeps_nothing_beyond_the_bound():
    gradients = np.ones((30, 256, 256))
    gradients[:, 0, :] = gradients[:, :, 0] = 1e-6
    gradients[:, 0, 0] = [1e-3] + [0] * 29
    # The first step would be 16, and is bounded to 3. That momentum decays for 29 steps, while the
    # row's root and the column's each fall by the root of 30. The 8 bits add some noise.
    on_paper = 3 * 0.1 * 0.9**29 / (1 - 0.9**30) * 30
    assert directions(gradients)[-1, 0, 0] == pytest.approx(on_paper, rel=0.4)


def test_an_embeddings_seldom_seen_rows_step_as_under_adam():
    gradients = np.random.default_rng(0).normal(size=(200, 128, 64))
    gradients[:, 0] *= 1000
    gradients[:-1, 8:] = gradients[:, 100:] = 0
    ours, adams = (directions(gradients, tx)[-1] for tx in (DIRECTION, optax.scale_by_adam()))
    assert not ours[100:].any()
    assert np.linalg.norm(ours[8:]) / np.linalg.norm(adams[8:]) == pytest.approx(1, abs=0.1)


def test_a_slow_momentum_does_not_freeze():
    gradients = np.ones((1000, 64, 128))
    gradients[500:] = -1
    ours = omp.scale_by_adam(0.998, moments="factored")
    expected = directions(gradients[:, :1, :1], optax.scale_by_adam(0.998))[-1].item()
    assert directions(gradients, ours)[-1].mean() == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("size", [0, 1e-30, 1e-12, 1e15, 1e30])
def test_any_finite_gradient_gives_a_finite_step_and_state(size):
    chex.assert_tree_all_finite(once(DIRECTION, arr(size * uneven(1, 64, 128)[0])))


def test_an_infinite_gradient_is_not_hidden_by_the_bound():
    assert np.isnan(once(DIRECTION, jnp.ones((64, 128)).at[0, 0].set(INF))[0][0, 0])


@pytest.mark.usefixtures("each_platform")
def test_a_skip_changes_no_bit_and_the_state_takes_three_bytes():
    tx = omp.mixed_precision(omp.adamw(0.1, moments="factored"), master="stochastic")
    params, state = run(tx, start := random_tree({"a": (64, 128)}, bf16), stream(start, 2))
    after, skipped = run(tx, params, [filled(params, INF)], state)
    assert_same_bits((after, skipped.master_state), (params, state.master_state))
    report = omp.memory_report(tx, jax.ShapeDtypeStruct((4096, 1024), bf16))
    assert (report.masters, report.moments) == (0, 4096 * 1024 + 4 * (4096 + 1024))


def test_carries_over_from_adam_and_back():
    """The second moment of these gradients factors exactly."""
    adam, params = optax.scale_by_adam(), {"a": jnp.zeros((64, 128))}
    sizes = np.outer(np.geomspace(0.01, 1, 64), np.geomspace(1, 100, 128))
    gradients = [{"a": arr(sizes * np.sign(x["a"]))} for x in stream(params, 5)]
    _, state = run(adam, params, gradients)
    factored = omp.carry_over(state, params, DIRECTION.init(params), params)
    back = omp.carry_over(factored, params, adam.init(params), params, same_moments=True)
    assert back.count == 5
    chex.assert_trees_all_close(back.nu, state.nu, rtol=1e-5)
    assert distance(back.mu, state.mu) < 0.06
    assert (
        distance(DIRECTION.update(gradients[0], factored)[0], adam.update(gradients[0], state)[0])
        < 0.06
    )


@pytest.mark.parametrize("factory", [omp.lion, omp.muon, omp.scale_by_muon])
def test_optimizers_without_a_second_moment_refuse_it(factory):
    with pytest.raises(ValueError, match=r"needs Adam's second moment.*'bfloat16' or 'int8'"):
        factory(0.1, moments="factored")


def rms_steps(tx, gradients, state=None):
    """Each element's RMS step."""
    _, steps = scanned(tx, gradients, state)
    return np.sqrt(np.mean(np.square(steps), 0))


@pytest.mark.parametrize("shape", [(24, 512, 8), (16, 64, 64), (80, 512), (2, 16, 512, 8)])
def test_the_layers_of_a_stack_share_no_factor(shape):
    rng = np.random.default_rng(0)
    each_column = 10 ** rng.uniform(-1, 1, (*shape[: max(len(shape) - 2, 1)], shape[-1]))
    sizes = each_column if len(shape) == 2 else each_column[..., None, :]
    gradients = jnp.float32(sizes * rng.normal(size=(100, *shape)))
    ours = rms_steps(DIRECTION, gradients)
    adam = rms_steps(optax.scale_by_adam(), gradients)
    if len(shape) > 2:
        ours, adam = ours.mean(-2), adam.mean(-2)
    np.testing.assert_allclose(ours, adam, rtol=0.2)


@pytest.mark.parametrize("old", [DIRECTION, optax.scale_by_adam()])
def test_columns_that_grow_after_a_carry_over_step_as_without_one(old):
    tx, gradients = DIRECTION, np.float32(np.random.default_rng(0).normal(size=(40, 256, 128)))
    gradients[30:, :, :8] *= 30
    before, after = gradients[:30], gradients[30:]

    def state_of(tx):
        return scanned(tx, before)[0]

    carried = omp.carry_over(state_of(old), before[0], tx.init(before[0]), before[0])
    actual, expected = (rms_steps(tx, after, x)[:, :8].mean() for x in (carried, state_of(tx)))
    assert actual == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("size", [1e16, 1e19, 1e30])
def test_huge_gradients_take_a_step_of_one(size, each_platform):
    steps = rms_steps(DIRECTION, jnp.full((3, 256, 512), size))
    np.testing.assert_allclose(steps, 1, rtol=0.1)


@pytest.mark.parametrize(
    ("axis", "each_platform"),
    each_value([1, 2, 0], ["gpu", "tpu", "cpu"]),
    indirect=["each_platform"],
)
def test_layers_along_any_axis_get_factors_of_their_own(axis, each_platform):
    """Each layer's gradient has rank one, so its second moment factors exactly."""
    rng = np.random.default_rng(0)
    layers = np.exp(rng.normal(size=(3, 64, 1))) * np.exp(rng.normal(size=(3, 1, 128)))
    grads = {"layers": jnp.float32(np.moveaxis(layers, 0, axis))}
    options = dict(moments="factored", stacked={"layers": (axis,)})
    tx = omp.mixed_precision(omp.scale_by_adam(**options))
    np.testing.assert_allclose(once(tx, grads)[0]["layers"], 1, rtol=1e-4)
    assert omp.layout(grads, **options).stats()["variance_bytes"] == 4 * 3 * (64 + 128)


def test_a_state_for_other_stacks_is_refused_until_it_is_carried_over():
    params, tx = (
        {"w": jnp.ones((64, 3, 128))},
        omp.scale_by_adam(moments="factored", stacked={"w": (1,)}),
    )
    _, state = run(DIRECTION, params, [params])
    with pytest.raises(ValueError, match=r"another stacked=.*carry_over"):
        tx.update(params, state)
    updates, _ = tx.update(params, omp.carry_over(state, params, tx.init(params), params))
    np.testing.assert_allclose(updates["w"], 1, rtol=0.1)
