"""The command-line options that the examples share."""

import argparse
from pathlib import Path


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, but got {text}")
    return int(text)


def natural(text: str) -> int:
    if int(text) < 0:
        raise argparse.ArgumentTypeError(f"must be 0 or more, but got {text}")
    return int(text)


def above_zero(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"must be positive, but got {text}")
    return float(text)


def parser(description: str | None, steps: int, plot: str | None = None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's own reference)")
    options.add_argument("--steps", type=positive, default=steps, help="default: %(default)s")
    if plot is not None:
        options.add_argument(
            "--plot", type=Path, default=Path("out", plot), help="default: %(default)s"
        )
    return options
