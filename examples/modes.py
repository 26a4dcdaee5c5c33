"""The validation loss of each memory mode against float32, over several seeds."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

import optax_mp as omp
from examples import data, model, options, training

ADAM_MODES = (
    "float32",
    "full",
    "remainder",
    "stochastic",
    "remainder+bfloat16",
    "stochastic+bfloat16",
    "stochastic+compressed",
    "full+int8",
    "remainder+int8",
    "stochastic+int8",
    "stochastic+int8_columns",
    "stochastic+factored",
    "plain-bfloat16",
    "float16",
    "float8",
)
LION_MODES = ("lion:float32", "lion:stochastic+bfloat16", "lion:stochastic+int8")
MODES = ADAM_MODES + LION_MODES


def baseline(mode: str) -> str:
    return "lion:float32" if mode in LION_MODES else "float32"


def setup(mode: str, rate: optax.Schedule) -> tuple[jnp.dtype, optax.GradientTransformation]:
    """The weights' dtype and the optimizer. The float32 and the plain modes use optax alone."""
    ours: Callable[..., optax.GradientTransformation] = functools.partial(omp.adamw, rate)
    theirs = optax.adamw(rate)
    if mode in LION_MODES:  # its steps are all of full size, so it takes a smaller rate
        ours = functools.partial(omp.lion, lambda count: rate(count) / 3)
        theirs = optax.lion(lambda count: rate(count) / 3)
    if mode in ("float16", "float8"):  # both with full masters; `loss_for` has the float8
        scaler = omp.dynamic_loss_scale(2**12) if mode == "float16" else None
        tx = omp.mixed_precision(
            optax.chain(omp.clip_by_global_norm(1.0), ours()), loss_scale=scaler
        )
        return jnp.dtype(jnp.float16 if scaler else jnp.bfloat16), tx
    master, _, moments = mode.removeprefix("lion:").partition("+")
    if master in ("float32", "plain-bfloat16"):
        tx = optax.chain(optax.clip_by_global_norm(1.0), theirs)
        return jnp.dtype(master.removeprefix("plain-")), tx
    step = (
        omp.compress_state(theirs)
        if moments == "compressed"
        else ours(moments=moments or "float32")
    )
    inner = optax.chain(omp.clip_by_global_norm(1.0), step)
    return jnp.dtype(jnp.bfloat16), omp.mixed_precision(inner, master=master)


def start(mode: str, tx: optax.GradientTransformation, weights: Any, dtype: Any) -> tuple[Any, Any]:
    begin = training.start_by_hand if mode == "plain-bfloat16" else omp.cast_and_init
    return begin(tx, weights, dtype)


def loss_for(mode: str, size: model.Size) -> model.Loss:
    return model.loss_function(size, "float8" if mode == "float8" else None)


def main() -> None:
    parser = options.parser(__doc__, steps=400)
    parser.add_argument("--seeds", type=options.positive, default=3, help="default: %(default)s")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    args = parser.parse_args()
    corpus, size, results = data.Corpus.of_bytes(args.text), model.Size(), {}
    for mode in dict.fromkeys([*map(baseline, args.modes), *args.modes]):
        dtype, tx = setup(mode, training.schedule(3e-3, args.steps))
        trainer, losses = training.Trainer(tx, loss_for(mode, size), corpus.validation()), []
        for seed in range(args.seeds):
            first = start(mode, tx, model.initial_params(size, seed), dtype)
            run = trainer.train(
                f"{mode}, seed {seed}", first, lambda i, s=seed: corpus.batch(i, s), args.steps
            )
            losses.append(run.final_loss)
        results[mode] = omp.memory_report(tx, run.params).bytes_per_parameter, np.array(losses)

    print(f"\n{'':26}{'B/param':>8}{'mean loss':>11}  vs float32, each seed")
    for mode, (memory, losses) in results.items():
        gaps = " ".join(f"{gap:+.2%}" for gap in losses / results[baseline(mode)][1] - 1)
        print(f"{mode:26}{memory:8.2f}{losses.mean():11.4f}  {gaps}")


if __name__ == "__main__":
    main()
