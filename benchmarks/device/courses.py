"""The whole train steps that are raced, as both JAX and PyTorch build them."""

import argparse
from pathlib import Path
from typing import NamedTuple

from benchmarks import llamas
from examples.llama.model import Config

BY_HAND = "JAX by hand"


class Course(NamedTuple):
    """A Llama on `rows` × `length` tokens, or "ViT" or "ResNet" on images of that side."""

    model: Config | str
    rows: int
    length: int
    has_masters: bool = True  # float32 ones, with float32 moments
    in_float8: bool = False
    documents: int | None = None  # in a row
    is_small: bool = False


_LARGEST = Course(llamas.EIGHT_BILLION, 1, 8192, has_masters=False)
COURSES = {
    "8B": _LARGEST,
    "ViT-B/16": Course("ViT", 128, 224),
    "1B": Course(llamas.ONE_BILLION, 4, 2048),
    "8B, float8": _LARGEST._replace(in_float8=True),
    "8B, packed": _LARGEST._replace(documents=18),
    "ResNet-50": Course("ResNet", 128, 224),
}


def _small(course: Course) -> Course:
    model = course.model if isinstance(course.model, str) else llamas.TINY
    return course._replace(model=model, rows=2, length=64, is_small=True)


def arguments(description: str) -> tuple[dict[str, Course], argparse.Namespace]:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--races", nargs="+", choices=COURSES, default=list(COURSES))
    parser.add_argument("--budget", type=float, default=4, help="in minutes (default: 4)")
    parser.add_argument("--output", type=Path, default=Path("out/device.jsonl"))
    parser.add_argument("--small", action="store_true", help="tiny sizes, to try it on a CPU")
    args = parser.parse_args()
    return {x: _small(COURSES[x]) if args.small else COURSES[x] for x in args.races}, args
