"""Muon against AdamW, each at its best learning rate from a grid of the same size."""

import numpy as np
import optax

import optax_mp as omp
from examples import data, model, options, training

RATES = 2e-3 * 2.0 ** np.arange(5)  # scale="match_adamw" lets both use the same grid


def optimizer(name: str, steps: int) -> optax.GradientTransformation:
    def build(peak: float) -> optax.GradientTransformation:
        rate = training.schedule(peak, steps)
        if name == "AdamW":
            step = omp.adamw(rate, weight_decay=0.0)
        else:
            step = omp.muon(rate, scale="match_adamw")
        return optax.chain(omp.clip_by_global_norm(1.0), step)

    return optax.inject_hyperparams(build)(peak=0.0)  # so that the whole grid compiles once


def main() -> None:
    parser = options.parser(__doc__, steps=400, plot="muon.png")
    parser.add_argument("--seeds", type=options.positive, default=3, help="default: %(default)s")
    args = parser.parse_args()
    corpus, size = data.Corpus.of_bytes(args.text), model.Size()

    def train(trainer: training.Trainer, name: str, peak: float, seed: int) -> training.Run:
        params = model.initial_params(size, seed)
        state = optax.tree.set(trainer.tx.init(params), peak=np.float32(peak))
        label, batch_at = f"{name} at {peak:g}, seed {seed}", lambda i: corpus.batch(i, seed)
        return trainer.train(label, params, batch_at, args.steps, state=state, evaluations=20)

    best, lines = {}, []
    for name in ("AdamW", "Muon"):
        tx = optimizer(name, args.steps)
        trainer = training.Trainer(tx, model.loss_function(size), corpus.validation())
        runs = {peak: train(trainer, name, peak, 0) for peak in RATES}
        peak = min(runs, key=lambda peak: np.nan_to_num(runs[peak].final_loss, nan=np.inf))
        best[name] = [runs[peak], *(train(trainer, name, peak, s) for s in range(1, args.seeds))]
        losses = ", ".join(f"{peak:g}: {run.final_loss:.4f}" for peak, run in runs.items())
        lines.append(f"{name} ({runs[peak].step_seconds * 1e3:.0f} ms a step) by rate: {losses}")

    print("", *lines, sep="\n")
    for seed, (adamw, muon) in enumerate(zip(best["AdamW"], best["Muon"])):
        reached = [step for step, loss in muon.validation.items() if loss <= adamw.final_loss]
        when = f"by step {reached[0]} ({reached[0] / args.steps:.0%})" if reached else "never"
        print(
            f"seed {seed}: AdamW ends at {adamw.final_loss:.4f}, Muon at {muon.final_loss:.4f}; "
            f"Muon reaches AdamW's loss {when}"
        )
    figure, (by_step, by_time) = training.panels(2)
    for color, (name, seeds) in zip(("C0", "C1"), best.items()):
        for run in seeds:
            steps, loss = np.array(list(run.validation.items())).T
            by_step.plot(steps, loss, color, label=name if run is seeds[0] else None)
            by_time.plot(steps * run.step_seconds, loss, color)
    by_step.set(xlabel="step", ylabel="validation loss", title="One line a seed")
    by_time.set(xlabel="seconds of training", title="The same runs against time")
    by_step.legend()
    training.save(figure, args.plot)


if __name__ == "__main__":
    main()
