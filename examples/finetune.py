"""Fine-tunes the pretrained distilgpt2 in any of the memory modes."""

import argparse
from typing import Any

import optax_mp as omp
from examples import data, gpt2, hub, model, modes, options, training


def compare(size: model.Size, weights: Any, corpus: data.Corpus, args: argparse.Namespace) -> None:
    lines = [f"\n{'':26}{'B/param':>8}{'loss before':>13}{'after':>8}{'vs float32':>20}  s/step"]
    curves = {}
    for mode in dict.fromkeys(["float32", *args.modes]):
        dtype, tx = modes.setup(mode, training.schedule(args.learning_rate, args.steps))
        params, state = modes.start(mode, tx, weights, dtype)
        trainer = training.Trainer(tx, modes.loss_for(mode, size), corpus.validation(8))
        before = trainer.evaluate(params)
        run = trainer.train(mode, (params, state), corpus.batch, args.steps, evaluations=3)
        curves[mode] = {0: before} | run.validation
        memory = omp.memory_report(tx, params).bytes_per_parameter
        first, last = (curves[mode][i] / curves["float32"][i] - 1 for i in (0, args.steps))
        losses = f"{before:13.4f}{run.final_loss:8.4f}{first:+10.2%}{last:+10.2%}"
        lines.append(f"{mode:26}{memory:8.2f}{losses}{run.step_seconds:8.1f}")
    print(*lines, sep="\n")

    figure, axes = training.panels(1)
    baseline = curves.pop("float32")
    training.plot_gaps(axes, curves, baseline)
    axes.set(
        title=f"Fine-tuning: float32 goes from {baseline[0]:.2f} to {baseline[args.steps]:.2f}"
    )
    figure.legend(loc="outside right center")
    training.save(figure, args.plot)


def arguments() -> argparse.ArgumentParser:
    parser = options.parser(__doc__, steps=30, plot="finetune.png")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--learning-rate", type=float, default=2e-5, help="default: %(default)s")
    default = ["stochastic+int8", "plain-bfloat16"]
    parser.add_argument(
        "--modes", nargs="+", choices=modes.MODES, default=default, help="beside float32"
    )
    return parser


def main() -> None:
    args = arguments().parse_args()
    text, folder = data.read_text(args.text), hub.locate(args.model)
    compare(*gpt2.load(folder), data.Corpus(hub.tokenize(folder, text), batch_size=2), args)


if __name__ == "__main__":
    main()
