"""Checks of what a compiler could spoil, for whatever device JAX finds."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_mp as omp
from benchmarks import harness, workloads
from benchmarks import step as step_benchmark
from optax_mp._core.platforms import simulated_platform

SHAPES = {"kernel": (300, 257), "bias": (257,), "gain": (4000,)}


class Mode(NamedTuple):
    master: str
    inner: optax.GradientTransformation
    # How far from a CPU's steps it may land. One last bit can change a stochastic rounding, and so
    # a weight by a whole unit.
    tolerance: float
    options: dict[str, Any] | None = None


def _adamw(moments: str = "float32") -> optax.GradientTransformation:
    return omp.adamw(1e-2, moments=moments)


MODES = {
    "full": Mode("full", _adamw(), 1e-4),
    "remainder": Mode("remainder", _adamw(), 1e-4),
    "stochastic": Mode("stochastic", _adamw(), 0.01),
    "remainder, bfloat16": Mode("remainder", _adamw("bfloat16"), 1e-3),
    "stochastic, bfloat16": Mode("stochastic", _adamw("bfloat16"), 0.01),
    "stochastic, int8": Mode("stochastic", _adamw("int8"), 0.02),
    "stochastic, int8_columns": Mode("stochastic", _adamw("int8_columns"), 0.02),
    "stochastic, factored": Mode("stochastic", _adamw("factored"), 0.02),
    "remainder, accumulate=2": Mode("remainder", _adamw(), 1e-4, {"accumulate": 2}),
    "stochastic, factored, bfloat16 accumulator": Mode(
        "stochastic", _adamw("factored"), 0.02, {"accumulate": 2, "accumulator_dtype": jnp.bfloat16}
    ),
    "compress_state": Mode("full", omp.compress_state(optax.adamw(1e-2)), 1e-3),
    "lion, int8, track_ema": Mode(
        "full", optax.chain(omp.lion(1e-2, moments="int8"), omp.track_ema(0.9)), 0.02
    ),
}


ODD_SHAPES = {"small": (7, 10), "odd": (129, 257)}
_OPTIMIZERS: dict[str, Callable[[str], optax.GradientTransformation]] = {
    "Adam": lambda moments: omp.adamw(1e-2, moments=moments),
    "Lion": lambda moments: omp.lion(1e-2, moments=moments),
    "Muon": lambda moments: omp.muon(1e-2, moments=moments, dtype=jnp.float32),
}
NARROW = {
    f"{name}, {moments}": optimizer
    for name, optimizer in _OPTIMIZERS.items()
    for moments in ("int8", "int8_columns", "bfloat16")
}
WIRINGS: dict[str, Callable] = {
    "bare": lambda tx: tx,
    "fp32_master": omp.fp32_master,
    "accumulate=2": lambda tx: omp.mixed_precision(tx, master="remainder", accumulate=2),
}


def _distance(actual: jax.Array, expected: jax.Array) -> float:
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def _bits(tree: Any) -> list[bytes]:
    return [np.asarray(x).tobytes() for x in jax.tree.leaves(tree)]


def _reference_device() -> jax.Device:
    """A CPU, unless `JAX_PLATFORMS` has left it out."""
    platforms = jax.config.jax_platforms
    return jax.devices("cpu" if not platforms or "cpu" in platforms else None)[0]


def _wrapped(mode: Mode) -> optax.GradientTransformation:
    inner = optax.chain(omp.clip_by_global_norm(1.0), mode.inner)
    scaler = omp.dynamic_loss_scale(4)
    return omp.mixed_precision(inner, loss_scale=scaler, master=mode.master, **mode.options or {})


def _run(
    tx: optax.GradientTransformation, params: Any, gradients: list[Any], step: Any = None
) -> list[Any]:
    """`(params, state)` before the first step and after each."""
    step, path = step or jax.jit(harness.applying(tx)), [(params, tx.init(params))]
    for grads in gradients:
        path.append(step(*path[-1], grads))
    return path


def _masters(params: Any, state: Any) -> np.ndarray:
    return np.concatenate(jax.tree.leaves(omp.master_params(state, params)), axis=None)


class Checks(NamedTuple):
    """`jit` compiles the programs under test, for `platform`."""

    platform: str
    jit: Callable = jax.jit
    require: Callable[[bool, str], None] = harness.require

    def mode(self, name: str) -> None:
        """The gradients are float32, and cast to float16 in the same program as the step."""
        tx, tolerance = _wrapped(MODES[name]), MODES[name].tolerance

        def step(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
            return harness.applying(tx)(params, state, optax.tree.cast(grads, jnp.float16))

        # The CPU's own form of the 8-bit step draws other noise.
        with jax.default_device(_reference_device()), simulated_platform(self.platform):
            params = workloads.normal(SHAPES, 0.1, jnp.bfloat16, 0)
            params["bias"] = params["bias"].at[0].set(-0.0)
            good = [workloads.normal(SHAPES, 1.0, jnp.float32, seed) for seed in range(1, 5)]
            # 7e4 becomes inf only by the cast, which a GPU's compiler is free to drop.
            faults = ("kernel", 7e4), ("gain", np.nan), ("gain", np.inf), ("bias", 7e4)
            bad = [good[0] | {leaf: good[0][leaf].at[-1].set(x)} for leaf, x in faults]
            gradients, params = jax.device_get(([*bad[:2], *good, *bad[2:]], params))
            start, *_, expected = (_masters(*x) for x in _run(tx, params, gradients, jax.jit(step)))
        path = _run(tx, params, gradients, self.jit(step))
        frozen = [_bits((weights, state.master_state)) for weights, state in path]
        exact = frozen[0] == frozen[2] != frozen[6] == frozen[8]
        self.require(exact, f"a skip changes no bit ({name})")
        culprits = [omp.last_overflow(path[i][1], params) for i in (1, 8)]
        self.require(culprits == [["kernel"], ["bias"]], f"a hidden overflow is seen ({name})")
        gap = np.linalg.norm(_masters(*path[-1]) - expected) / np.linalg.norm(expected - start)
        self.require(gap < tolerance, f"the steps are a CPU's, to {gap:.0e} ({name})")

    def small_leaves(self, name: str) -> None:
        """With no skip, whose select would stand between the rounding and the store.

        A kernel stores the bytes of a small or an odd leaf one by one, and not four at a time.
        """
        params, *gradients = (workloads.normal(ODD_SHAPES, 1.0, jnp.float32, x) for x in range(7))
        for wiring, wrap in WIRINGS.items():
            narrow, wide = (wrap(NARROW[name](x)) for x in (name.partition(", ")[2], "float32"))
            start = params if wiring == "bare" else omp.cast(params, jnp.bfloat16)
            ends = (
                _run(tx, start, gradients, self.jit(harness.applying(tx)))[-1]
                for tx in (narrow, wide)
            )
            moved = [optax.tree.sub(omp.master_params(s, p), start) for p, s in ends]
            gap = max(jax.tree.leaves(jax.tree.map(_distance, *moved)))
            limit = 0.2 if name.startswith("Lion") else 0.03  # one flipped sign is a whole step
            self.require(
                gap < limit, f"small leaves follow float32, to {gap:.0e} ({name}, {wiring})"
            )

    def state_on_the_host(self) -> None:
        tx, params = (
            _wrapped(Mode("full", _adamw(), 0, {"accumulate": 2})),
            jnp.ones(8, jnp.bfloat16),
        )
        state = _run(tx, params, [params])[-1][1]
        host = jax.device_put(state, params.sharding.with_memory_kind("pinned_host"))
        self.require(
            _bits(omp.stats(host)) == _bits(omp.stats(state)), "stats reads a host's state"
        )

    def casts_in_the_same_program(self) -> None:
        wide, grads = (workloads.normal(SHAPES, 1.0, jnp.float32, seed) for seed in range(2))
        for dtype in map(jnp.dtype, (jnp.float16, jnp.bfloat16)):
            tx = omp.mixed_precision(optax.sgd(2.0**-7))

            def first_step(wide: Any, grads: Any, tx: Any = tx, dtype: Any = dtype) -> Any:
                params = omp.cast(wide, dtype)
                return harness.applying(tx)(params, tx.init(params), grads)[0]

            same = _bits(self.jit(first_step)(wide, grads)) == _bits(first_step(wide, grads))
            self.require(same, f"cast, init and a step give the same {dtype} in one program")

        params = omp.cast(wide, jnp.float16)
        bare = optax.chain(omp.dynamic_loss_scale(4), omp.fp32_master(omp.adamw(1e-2)))
        step = self.jit(lambda p, s, g: harness.applying(bare)(p, s, optax.tree.cast(g, "float16")))
        for leaf in ("kernel", "bias"):
            after, state = step(params, bare.init(params), grads | {leaf: grads[leaf] + 7e4})
            finite = all(np.isfinite(x).all() for x in jax.tree.leaves(after))
            found = omp.last_overflow(state, params) == [leaf]
            self.require(finite and found, f"a bare scaler sees a hidden overflow ({leaf})")

    def rounding(self) -> None:
        rng = np.random.default_rng(0)
        values = rng.normal(size=(4, 20000)) * 10 ** rng.uniform(-8, 3, (4, 20000))
        tx = omp.mixed_precision(optax.sgd(0.5))
        for dtype in map(jnp.dtype, (jnp.float16, jnp.bfloat16)):
            start, *gradients = values.astype(dtype)
            expected = start.astype(np.float32)
            for grad in gradients:
                expected = expected - grad.astype(np.float32) / 2
            weights, state = _run(tx, jnp.asarray(start), gradients)[-1]
            same = np.array_equal(omp.master_params(state, weights), expected)
            self.require(
                same and np.array_equal(weights, expected.astype(dtype)),
                f"NumPy's {dtype} rounding",
            )
            wide = values[0].astype(np.float32)
            masters = jax.jit(lambda x, d=dtype: tx.init(x.astype(d)).master_state.masters)(wide)
            stored = wide.astype(dtype).astype(np.float32)
            self.require(
                np.array_equal(masters, stored), f"init sees a {dtype} cast in its own program"
            )

        params, *gradients = (
            workloads.normal(SHAPES, 1.0, jnp.bfloat16, seed) for seed in range(9)
        )
        # Exact products, as two programs may fuse a multiplication and an addition differently.
        formats = (omp.mixed_precision(optax.sgd(2.0**-7), master=m) for m in ("full", "remainder"))
        ends = (_run(tx, params, gradients)[-1] for tx in formats)
        full, remainder = (_bits(omp.master_params(state, weights)) for weights, state in ends)
        self.require(full == remainder, "remainder masters have the bits of full ones")

        tx = omp.mixed_precision(optax.identity(), master="stochastic")
        moved, _ = _run(tx, jnp.ones(10**6, jnp.bfloat16), [jnp.full(10**6, 0.3 * 2**-7)])[-1]
        share = np.mean(np.asarray(moved, np.float64) - 1) * 2**7
        self.require(
            abs(share - 0.3) < 0.002, f"a step of 0.3 units rounds up {share:.4f} of the time"
        )

    def repeats(self) -> None:
        shapes = workloads.many(21) | {"large": (1024, 1024)}
        params, *gradients = (
            workloads.normal(shapes, 1.0, jnp.bfloat16, seed) for seed in range(9)
        )
        tx = _wrapped(MODES["stochastic"])
        first, second = (_bits(_run(tx, params, gradients)) for _ in range(2))
        self.require(first == second, "two runs, compiled apart, give the same bits")

    def norms(self, elements: int) -> None:
        grads, tx = (
            workloads.normal({"x": (elements,)}, 1.0, jnp.bfloat16, 0),
            omp.clip_by_global_norm(1),
        )
        error = (
            jax.jit(tx.update)(grads, None)[1].input_norm
            / np.linalg.norm(np.asarray(grads["x"], float))
            - 1
        )
        self.require(
            abs(error) < 1e-5, f"the norm of {elements:,} elements is {abs(error):.0e} from float64"
        )

    def peers(self) -> None:
        params, grads = step_benchmark.problem(SHAPES, jnp.bfloat16)
        (peer,) = step_benchmark.optax_runners(params, grads, ["where"])
        runners = [peer, step_benchmark.ours("", step_benchmark.wrapped(), params, grads)]
        if harness.HAS_TORCH:
            runners.append(step_benchmark.torch_runner(params, grads))
        harness.race(runners, 1)
        harness.check_agreement(runners, params, 1e-4, self.require)

    def autocast(self) -> None:
        """Against float64, so that a device's TF32 or bfloat16 passes can't hide on both sides."""
        x, w = workloads.normal({"x": (256, 256), "w": (256, 256)}, 1.0, jnp.float32, 0).values()
        exact = np.asarray(x, np.float64) @ np.asarray(w, np.float64)
        for name, fn, least, most in (
            ("a kept matmul", omp.autocast(omp.keep_float32(jnp.dot)), 0, 1e-5),
            ("a bfloat16 matmul", omp.autocast(jnp.dot), 1e-3, 4e-3),
            ("a float8 matmul", omp.autocast(jnp.dot, products="float8"), 1e-2, 5e-2),
        ):
            error = np.linalg.norm(self.jit(fn)(x, w) - exact) / np.linalg.norm(exact)
            self.require(least <= error < most, f"{name} is {error:.0e} from float64")
        rates, positions = np.float32([[1.0], [0.3]]), np.arange(4096, dtype=np.float32)[None]
        angles = self.jit(omp.autocast(jnp.dot))(rates, positions)
        self.require(np.allclose(angles, rates * positions, 1e-6), "rotary angles stay in float32")
