"""`train_step` in the loops of Flax's users, against the same loops in plain Flax."""

import functools
import math

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import optax_mp as omp
from optax_mp._train_step import strategies
from tests.helpers import bf16, f16, f32
from tests.train_step import digits
from tests.train_step.digits import batches, linen_loss, linen_run, linen_state, nnx_loss

MOMENTUM = optax.sgd(0.05, 0.9)
SGD = omp.mixed_precision(optax.sgd(1.0))


def nnx_objects(tx, wrt=nnx.Param):
    model = digits.NnxCnn(nnx.Rngs(0))
    return model, nnx.Optimizer(model, tx, wrt=wrt), nnx.Rngs(1)


def arrays(tree):
    def plain(x):
        is_a_key = jnp.issubdtype(jnp.result_type(x), jax.dtypes.prng_key)
        return np.array(jax.random.key_data(x) if is_a_key else x, np.float64)

    return [plain(x) for x in jax.tree.leaves(tree)]


def assert_close(actual, expected):
    chex.assert_trees_all_close(arrays(actual), arrays(expected), atol=2e-5, rtol=0)


def nnx_run(step, objects, data):
    for batch in data:
        step(*objects, batch)
    return nnx.state(objects)


HEAD = nnx.All(nnx.Param, nnx.PathContains("linear2"))
# Ours, and what it must equal in plain optax.
OPTIMIZERS = {
    "plain": (MOMENTUM, MOMENTUM),
    "accumulated": (omp.mixed_precision(MOMENTUM, accumulate=2), optax.MultiSteps(MOMENTUM, 2)),
}


@pytest.mark.parametrize(
    ("name", "wrt", "remedies"),
    [
        ("plain", nnx.Param, ()),
        ("plain", HEAD, ()),
        ("accumulated", nnx.Param, ()),
        ("plain", nnx.Param, ("checkpoint", "step_in_backward")),
    ],
)
@pytest.mark.filterwarnings("ignore:step_in_backward")
def test_nnx_in_float32_gives_the_plain_loops_weights_statistics_and_streams(
    name, wrt, remedies, monkeypatch
):
    monkeypatch.setattr(strategies.StepBuilder, "candidates", lambda *_, **__: [remedies])
    ours, theirs = (nnx_objects(tx, wrt) for tx in OPTIMIZERS[name])

    @nnx.jit
    def plain(model, optimizer, rngs, batch):
        grads, _ = nnx.grad(nnx_loss, argnums=nnx.DiffState(0, wrt), has_aux=True)(
            model, rngs, batch
        )
        optimizer.update(model, grads)

    frozen = ours[0].linear1.kernel[...]
    nnx_run(omp.train_step(nnx_loss, has_aux=True, dtype=f32), ours, batches(4))
    nnx_run(plain, theirs, batches(4))
    assert_close(nnx.state(ours[::2]), nnx.state(theirs[::2]))
    assert ours[1].step[...] == ours[2].default.count[...] == 4
    assert wrt is not HEAD or not frozen.is_deleted()


@pytest.mark.parametrize("name", [*OPTIMIZERS, "frozen"])
def test_linen_in_float32_gives_the_plain_loops_weights_and_statistics(name):
    head = optax.partition(
        {True: MOMENTUM, False: optax.set_to_zero()}, lambda x: {k: k == "Dense_1" for k in x}
    )
    ours, theirs = map(linen_state, OPTIMIZERS.get(name, (head, head)))
    ours = linen_run(omp.train_step(linen_loss, mutable="batch_stats", dtype=f32), ours, batches(4))
    theirs = linen_run(digits.plain_linen_step, theirs, batches(4))
    assert_close(*((x.step, x.params, x.batch_stats) for x in (ours, theirs)))


def test_both_reach_the_plain_loops_accuracy_in_16_bits():
    data, tx = batches(115), omp.mixed_precision(omp.adamw(5e-3))
    nnx_run(digits.plain_nnx_step, plain := nnx_objects(optax.adamw(5e-3)), data)
    model, optimizer = omp.cast_and_init(tx, digits.NnxCnn(nnx.Rngs(0)), bf16)
    step = omp.train_step(nnx_loss, has_aux=True)
    nnx_run(step, (model, optimizer, rngs := nnx.Rngs(1)), data)
    assert digits.nnx_accuracy(model) > digits.nnx_accuracy(plain[0]) - 0.015 > 0.93
    assert (omp.stats(optimizer)["steps"], model.linear1.kernel.dtype) == (115, bf16)

    model.eval()  # which is another program, that draws nothing
    step(model, optimizer, rngs, data[0])
    assert rngs.default.count[...] == 115

    plain = linen_run(digits.plain_linen_step, linen_state(optax.adamw(5e-3)), data)
    ours = linen_run(omp.train_step(linen_loss, mutable="batch_stats"), linen_state(tx), data)
    assert digits.linen_accuracy(ours) > digits.linen_accuracy(plain) - 0.015 > 0.93


def test_an_overflow_keeps_the_statistics_and_moves_the_streams():
    tx = omp.mixed_precision(omp.adamw(1e-2), loss_scale=omp.dynamic_loss_scale(2**8))
    good, bad = batches(2)
    bad["image"] = np.full_like(bad["image"], np.inf)
    model, optimizer, rngs = objects = nnx_objects(tx)
    step = omp.train_step(nnx_loss, has_aux=True, dtype=f16)
    step(*objects, good)
    before = arrays(nnx.state(model, nnx.Not(nnx.RngState)))
    step(*objects, bad)
    chex.assert_trees_all_equal(arrays(nnx.state(model, nnx.Not(nnx.RngState))), before)
    assert model.dropout1.rngs.count[...] == rngs.default.count[...] == 2
    assert (omp.stats(optimizer)["steps"], omp.stats(optimizer)["skipped_total"]) == (1, 1)

    step = omp.train_step(linen_loss, mutable="batch_stats", dtype=f16)
    state = linen_run(step, linen_state(tx), [good])
    before = arrays((state.params, state.batch_stats))
    state = linen_run(step, state, [bad])
    chex.assert_trees_all_equal(arrays((state.params, state.batch_stats)), before)


def test_a_metric_in_the_batch_counts_a_skipped_step_too():
    def loss(model, average, x):
        average.update(values=3.0)
        return model(x).sum()

    objects = (
        *omp.cast_and_init(SGD, nnx.Linear(2, 2, rngs=nnx.Rngs(0)), bf16),
        nnx.metrics.Average(),
    )
    nnx_run(omp.train_step(loss), objects, [np.ones(2), np.full(2, np.inf)])
    assert (objects[2].compute(), objects[2].count[...]) == (3, 2)


def test_a_resume_by_orbax_continues_bit_for_bit(tmp_path):
    tx, data = omp.mixed_precision(omp.adamw(1e-2), accumulate=2), batches(5)

    def restored(name, saved, fresh):
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / name, saved)
            checkpointer.wait_until_finished()
            return checkpointer.restore(tmp_path / name, fresh)

    first, second = (nnx_objects(tx) for _ in range(2))
    step = omp.train_step(nnx_loss, has_aux=True)
    nnx.update(second, restored("nnx", nnx_run(step, first, data[:3]), nnx.state(second)))
    chex.assert_trees_all_equal(*(arrays(nnx_run(step, x, data[3:])) for x in (first, second)))

    step = omp.train_step(linen_loss, mutable="batch_stats")
    first = linen_run(step, linen_state(tx), data[:3])
    both = first, restored("linen", first, linen_state(tx))
    chex.assert_trees_all_equal(*(arrays(linen_run(step, x, data[3:])) for x in both))


def counting(w, seen, x):
    seen["mean"], seen["calls"] = (seen["mean"] + x) / 2, seen["calls"] + 1
    return ((w * x).sum(), x), seen


def test_trees_carry_a_model_state():
    step = omp.train_step(counting, SGD, mutable=True, has_aux=True)
    seen = {"mean": jnp.zeros(()), "calls": 0, "frozen": jnp.ones(2, bf16), "name": "mine"}
    carried = *omp.cast_and_init(SGD, jnp.ones(2), bf16), seen
    for x in (2.0, np.inf, 4.0):
        *carried, value = step(*carried, x)
    assert (carried[0].tolist(), *value) == ([-5, -5], -8, 4)
    assert (carried[2]["mean"], carried[2]["calls"]) == (2.5, 3)
    assert carried[2]["frozen"] is seen["frozen"]


def test_the_plans_code_makes_the_same_step():
    libraries = dict(jax=jax, jnp=jnp, math=math, nnx=nnx, omp=omp, optax=optax, tx=SGD)
    step, names = omp.train_step(nnx_loss, has_aux=True), libraries | {"loss": nnx_loss}
    exec(step.plan(*nnx_objects(SGD), batches(1)[0]).code, names)
    assert_close(*(nnx_run(x, nnx_objects(SGD), batches(1)) for x in (step, names["step"])))

    def arguments():
        state = linen_state(SGD)
        return state.params, state.opt_state, state.batch_stats, batches(1)[0], state.key

    step, names = omp.train_step(linen_loss, SGD, mutable=True), libraries | {"loss": linen_loss}
    exec(step.plan(*arguments()).code, names)
    assert_close(step(*arguments()), names["step"](*arguments()))


def corner(params, x):
    return (x @ params["kernel"])[0, 0]


@pytest.mark.parametrize(
    ("loss", "options", "expected"),
    [
        (corner, {}, 1),
        (corner, {"keep": "kernel"}, 1.001),
        (corner, {"dtype": f32}, 1.001),
        (omp.autocast(corner, keep="kernel"), {}, 1.001),
    ],
)
def test_it_takes_the_autocasts_options(loss, options, expected):
    started = omp.cast_and_init(SGD, {"kernel": jnp.eye(16)}, bf16)
    value = omp.train_step(loss, SGD, **options)(*started, np.full((16, 16), 1.001))[2]
    assert value == np.float32(expected)


def test_a_loss_that_is_an_autocast_still_gets_the_kernel():
    calls = []

    def kernel(*args, **kwargs):
        calls.append(args[0].dtype)
        return jax.nn.dot_product_attention(*args, **kwargs)

    def loss(params, x):
        query, key, value = ((x @ params[name]).reshape(1, 32, 2, 16) for name in "qkv")
        return jax.nn.dot_product_attention(query, key, value).sum()

    step = omp.train_step(omp.autocast(loss, keep="^q$"), SGD, attention=kernel)
    step.plan(*omp.cast_and_init(SGD, dict.fromkeys("qkv", jnp.eye(32)), bf16), jnp.eye(32))
    assert set(calls) == {jnp.dtype(bf16)}


class Averaging(digits.TrainState):
    def apply_gradients(self, **kwargs):
        return super().apply_gradients(**kwargs)


def sowing(model, x):
    model.seen = nnx.Intermediate(x)
    return model(x).sum()


def trees(loss, *batch, **options):
    return omp.train_step(loss, SGD, **options)(*omp.cast_and_init(SGD, jnp.ones(2), bf16), *batch)


MISTAKES = {
    r"functools.partial\(loss, train=True\)": lambda: trees(lambda w, x: w[0] if x else w[1], True),
    "pass has_aux=True": lambda: trees(lambda w: (w.sum(), w)),
    r"no pair. Return \(value, aux\)": lambda: trees(jnp.sum, has_aux=True),
    "must return .value, new_model_state": lambda: trees(lambda w, s: w.sum(), 0, mutable=True),
    "Return the same tree": lambda: trees(lambda w, s: (w.sum(), {"a": s}), 0, mutable=True),
    "Keep it in float32": lambda: trees(lambda w, s: (w.sum(), s + 1), bf16(0), mutable=True),
    "Start it with the shape": lambda: trees(lambda w, s: (w.sum(), w), 0.0, mutable=True),
    "With a tx, pass True": lambda: trees(jnp.sum, mutable="batch_stats"),
    "all options to train_step": lambda: trees(omp.autocast(jnp.sum), dtype=f16),
    r"call train_step\(loss, tx\)": lambda: omp.train_step(jnp.sum)(jnp.ones(2), ()),
    "Leave tx out": lambda: omp.train_step(nnx_loss, SGD)(*nnx_objects(SGD)),
    r"adds \['batch_stats', 'key'\]": lambda: omp.train_step(sum, mutable="stats")(
        linen_state(SGD)
    ),
    "apply_gradients of its own": lambda: omp.train_step(sum)(Averaging(**vars(linen_state(SGD)))),
    "nnx.pop": lambda: omp.train_step(sowing)(
        *omp.cast_and_init(SGD, nnx.Linear(2, 2, rngs=nnx.Rngs(0)), bf16), np.ones(2)
    ),
}


@pytest.mark.parametrize("remedy", MISTAKES)
def test_a_mistake_gets_its_remedy(remedy):
    with pytest.raises((TypeError, ValueError), match=remedy):
        MISTAKES[remedy]()


def test_a_later_call_is_still_told_from_an_earlier_one():
    """Calls like a recent one take a short cut."""
    step = omp.train_step(lambda w, x, how: getattr(jnp, how)(w * x), SGD)
    for x, how in 2 * [
        (np.ones(2), "sum"),
        (np.ones(2), "mean"),
        (jnp.ones((3, 2)), "sum"),
        (2, "sum"),
    ]:
        params, state = omp.cast_and_init(SGD, jnp.ones(2), bf16)
        assert step(params, state, x, how)[2] == getattr(np, how)(np.ones(2) * x)
    with pytest.raises(TypeError, match="jitted already"):
        jax.jit(functools.partial(step, params, state, how="sum"))(2)
