import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_mp as omp
from tests.helpers import INF, arr, bf16, f16, filled, run


def test_check_raises_at_the_limit_and_names_the_leaves():
    tx = omp.mixed_precision(optax.sgd(0.1), loss_scale=omp.dynamic_loss_scale(64))
    params = {
        "a": jnp.ones(9000, f16),
        "b": jnp.ones(3, f16),
        "c": jnp.ones(9000, f16),
        "d": jnp.ones(70),
    }
    bad = params | {"c": filled(params["c"], INF), "d": params["d"].at[-1].set(INF)}
    assert omp.last_overflow(tx.init(params), params) == []
    params, state = run(tx, params, [bad] * 49)
    omp.check(state, params)
    params, state = run(tx, params, [bad], state)
    with pytest.raises(
        omp.TrainingStalled, match=r"(?s)row: 50.*scale is 1\..*leaves: c, d\..*min_scale"
    ):
        omp.check(state, params)
    params, state = run(tx, params, [params], state)
    omp.check(state, params, max_skipped_in_a_row=1)
    assert omp.last_overflow(state, params) == ["c", "d"]
    with pytest.raises(ValueError, match="doesn't have"):
        omp.last_overflow(state, {"a": params["a"]})
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(omp.check)(state, params)


def test_overflows_under_a_mask_and_from_elsewhere():
    params = {"a": arr(1), "b": arr(1)}
    tx = optax.partition({0: optax.set_to_zero(), 1: omp.dynamic_loss_scale()}, {"a": 0, "b": 1})
    _, state = tx.update(filled(params, INF), tx.init(params))
    assert omp.last_overflow(state, params) == ["b"]
    _, state = tx.update(params, state, found_overflow=True)
    with pytest.raises(omp.TrainingStalled, match="found_overflow"):
        omp.check(state, params, max_skipped_in_a_row=2)
    with pytest.raises(ValueError, match="Nothing in this optimizer"):
        omp.last_overflow(optax.adam(0.1).init(params), params)


def test_range_report_worked_out_on_paper():
    grads = {
        "low": arr([0, 2**-25, -(2**-24.9), 2**-14]),
        "high": arr([65519, -65520]),
        "n": jnp.array(1),
    }
    report = omp.range_report(grads)
    assert (report.underflow, report.subnormal, report.overflow) == pytest.approx((0.2, 0.2, 0.2))
    assert report.leaves["high"][:4] == (2, 0, 0, 0.5)
    assert report.suggested_scale == 2**-4
    assert omp.range_report(grads, scale=4).underflow == 0
    assert omp.range_report(grads, bf16).suggested_scale == 1
    assert omp.range_report(arr([0])).suggested_scale == 1
    assert omp.range_report(arr([np.nan, 1])).overflow == 0.5
    with pytest.raises(TypeError, match="already lost"):
        omp.range_report(arr([1], f16))


def test_the_plot_shows_the_worst_leaves_before_and_after(tmp_path):
    figure = omp.range_report(
        {"$a^$": arr([1e-9]), "b": arr([1e-6]), "c": arr([1]), "d": arr([0])}
    ).plot(2)
    figure.savefig(tmp_path / "plot.png")
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == ["$a^$", "b"]
    before, after = (axes.lines[0].get_xdata() for axes in figure.axes)
    np.testing.assert_allclose([before, after / 2**12], [[1e-9, 1e-6]] * 2, rtol=1e-6)


def test_plotting_without_matplotlib(monkeypatch):
    monkeypatch.delitem(sys.modules, "optax_mp._reports.range_plot", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ModuleNotFoundError, match="pip install matplotlib"):
        omp.range_report(arr([1])).plot()


@pytest.mark.parametrize(("master", "extra"), [("full", 4), ("remainder", 2), ("stochastic", 0)])
@pytest.mark.parametrize(
    ("moments", "size"), [("float32", 8), ("bfloat16", 4), ("int8", 2.125), ("int8_columns", 2.125)]
)
def test_bytes_a_parameter(master, extra, moments, size):
    params = jax.ShapeDtypeStruct((2**15, 2**15), bf16)
    report = omp.memory_report(
        omp.mixed_precision(omp.adamw(0.1, moments=moments), master=master), params
    )
    assert (report.weights, report.masters, report.moments) == tuple(
        n * 2**30 for n in (2, extra, size)
    )
    assert 0 < report.rest < 100
    assert report.bytes_per_parameter == pytest.approx(2 + extra + size)


@pytest.mark.parametrize("make", [omp.layout, omp.muon_routes, omp.range_report])
def test_a_thousand_leaves_print_and_paths_stay_text(make):
    leaf = np.ones((2, 2), np.float32)
    report = make({"<b>&": leaf} | {f"layer{i}": leaf for i in range(999)})
    assert len(str(report).splitlines()) < 50
    assert "960 more rows" in str(report)
    assert "layer998" in report.to_text(max_rows=None)
    assert "&lt;b&gt;&amp;" in report._repr_html_()
    assert report._repr_html_().count("<tr>") == 1001
