"""What a function does to NNX objects is kept, as it is without autocast."""

import functools

import chex
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import errors, nnx

import optax_mp as omp
from tests.autocast.test_autocast import W, X
from tests.helpers import bf16, distance


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.linear, self.norm = nnx.Linear(16, 16, rngs=rngs), nnx.BatchNorm(16, rngs=rngs)
        self.table, self.total = W, jnp.zeros(())

    def __call__(self, x):
        return self.norm(self.linear(x)) @ self.table


def test_a_random_stream_moves_on():
    ours, theirs = nnx.Rngs(0).default, nnx.Rngs(0).default

    def draw(stream):
        return jax.random.normal(stream())

    assert [omp.autocast(draw)(ours) for _ in range(2)] == [draw(theirs) for _ in range(2)]


def test_a_bare_variable_changes_and_keeps_its_dtype():
    def count(counters):
        counters["calls"][...] += 1

    counters = {"calls": nnx.Variable(jnp.ones((), bf16))}
    omp.autocast(count)(counters)
    assert (counters["calls"][...], counters["calls"].dtype) == (2, bf16)


def test_an_optimizers_step_is_kept():
    def step(net, optimizer):
        optimizer.update(net, nnx.grad(lambda net: jnp.sin(net(X)).sum())(net))

    def stepped(step):
        net = Net()
        optimizer = nnx.Optimizer(net, optax.sgd(0.01, 0.9), wrt=nnx.Param)
        step(net, optimizer)
        assert optimizer.step[...] == 1
        return nnx.state(net, nnx.Param), nnx.state(optimizer)

    assert distance(stepped(omp.autocast(step)), stepped(step)) < 0.03


def test_changed_attributes_are_kept_and_other_variables_stay_the_same_objects():
    def evaluate(net):
        net.eval()
        net.total += 2
        return net(X)

    net = Net()
    net.linear.kernel = kernel = nnx.Param(W.astype(bf16))
    omp.autocast(evaluate)(net)
    assert net.norm.use_running_average
    assert net.total == 2
    assert net.linear.kernel is kernel
    assert kernel.dtype == bf16


def test_a_variable_that_a_call_makes_is_kept():
    def sow(net):
        if not hasattr(net, "seen"):
            net.seen = nnx.Intermediate(())
        net.seen.set_value((*net.seen.get_value(), net(X)))

    net = Net()
    for _ in range(2):
        omp.autocast(sow)(net)
    assert [distance(x, Net()(X)) < 0.01 for x in net.seen.get_value()] == [True, True]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda net: net,
        lambda net: net.__call__,
        omp.autocast,
        omp.keep_float32,
        lambda net: omp.keep_float32(omp.autocast(net.__call__)),
        lambda net: functools.partial(Net.__call__, net),
    ],
)
def test_batch_statistics_behind_a_wrapper(wrap):
    net, expected = Net(), Net()
    cast = omp.autocast(wrap(net))
    assert len(omp.precision_report(cast, X).products) == 2
    assert not net.norm.mean[...].any()  # a report changes nothing
    assert distance(cast(X), expected(X)) < 0.01
    chex.assert_trees_all_close(nnx.state(net), nnx.state(expected), atol=1e-3)


def test_a_module_that_is_passed_twice_or_with_a_part_of_it():
    net, expected = Net(), Net()

    def fn(net, again, norm):
        return norm(again(net(X)))

    assert (
        distance(omp.autocast(fn)(net, net, net.norm), fn(expected, expected, expected.norm)) < 0.02
    )
    assert distance(net.norm.var[...], expected.norm.var[...]) < 1e-3


def test_a_module_from_outside_a_gradient_stays_usable():
    net = Net()
    net.eval()
    jax.grad(lambda x: omp.autocast(net)(x).sum())(X)
    net.train()
    assert distance(net(X), Net()(X)) == 0


def test_a_state_is_passed_by_value():
    graph, params, rest = nnx.split(Net(), nnx.Param, ...)

    def loss(params, rest):
        net = nnx.merge(graph, params, rest)
        return net(X).sum(), nnx.state(net, nnx.BatchStat)

    _, statistics = jax.grad(omp.autocast(loss), has_aux=True)(params, rest)
    assert statistics["norm"]["mean"][...].any()
    assert not rest["norm"]["mean"][...].any()


def test_changing_a_closed_over_module_is_refused_with_the_remedy():
    net = Net()
    with pytest.raises(errors.TraceContextError, match="Pass the object as an argument"):
        omp.autocast(lambda x: net(x))(X)


@pytest.mark.parametrize("kind", ["ref", "hijax"])
def test_variables_that_are_refs_keep_their_values_and_their_changes(kind):
    with nnx.var_defaults(**{kind: True}):
        norm = nnx.BatchNorm(4, momentum=0.5, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
        y = omp.autocast(lambda norm, x: norm(x))(norm, jnp.full((3, 4), 2.0))
    assert not y.any()
    assert norm.scale[...].tolist() == norm.mean[...].tolist() == [1] * 4
    assert getattr(norm.mean, kind)


def test_a_16_bit_ref_is_refused():
    mean_square = omp.autocast(lambda ref: jnp.mean(ref[...] ** 2), jnp.float16)
    assert mean_square(jax.new_ref(jnp.full(4, 300.0))) == 90000
    with pytest.raises(TypeError, match=r"float16 jax.Ref.*ref\[...\]"):
        mean_square(jax.new_ref(jnp.full(4, 300, jnp.float16)))
