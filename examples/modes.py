"""The validation loss of each memory mode against float32, over several seeds."""

from typing import Any

import numpy as np
import optax

import optax_mp as omp
from examples import data, model, optimizers, options, training
from examples.optimizers import LION_MODES, MODES, setup


def baseline(mode: str) -> str:
    return "lion:float32" if mode in LION_MODES else "float32"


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
        dtype, tx = setup(mode, optimizers.schedule(3e-3, args.steps))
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
