"""The patterns of `keep` and `lower`."""

import difflib
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from optax_mp._autocast.matmul_graph import Matmul
from optax_mp._core import checks

_NEAREST = 3


class Patterns(NamedTuple):
    """Regular expressions, or a function that tells of a name whether it is meant."""

    argument: str
    expressions: tuple[re.Pattern, ...] = ()
    function: Callable[[str], bool] | None = None

    @classmethod
    def of(cls, argument: str, given: checks.Keep) -> "Patterns":
        if callable(given):
            return cls(argument, function=given)
        return cls(argument, tuple(checks.expressions(argument, given)))

    def and_also(self, expressions: Sequence[str]) -> "Patterns":
        return self._replace(expressions=(*self.expressions, *map(re.compile, expressions)))

    @property
    def is_empty(self) -> bool:
        return not self.expressions and self.function is None

    def match_name(self, name: str) -> bool:
        if self.function is not None and self.function(name):
            return True
        return any(expression.search(name) for expression in self.expressions)

    def match(self, matmul: Matmul) -> bool:
        return not self.is_empty and any(self.match_name(x) for x in matmul.names() if x)

    def match_only_the_number(self, matmul: Matmul) -> bool:
        *others, number = matmul.names()
        return bool(number) and self.match_name(number) and not any(map(self.match_name, others))

    def refuse_unmatched(self, matmuls: Sequence[Matmul]) -> None:
        if not self.expressions:
            return
        names = sorted({name for matmul in matmuls for name in matmul.names() if name})
        for expression in self.expressions:
            if not any(map(expression.search, names)):
                raise ValueError(
                    f"{self.argument} has the pattern {expression.pattern!r}, which matches no "
                    "matmul or convolution of this call. Correct or remove it. The nearest "
                    f"names are {_nearest(expression.pattern, names)}; precision_report lists all."
                )


def _nearest(pattern: str, names: list[str]) -> list[str]:
    """The names most like a pattern.

    A pattern is often one part of a long name, so each part is compared too.
    """

    def likeness(name: str) -> float:
        return max(
            difflib.SequenceMatcher(a=pattern, b=x).ratio() for x in (name, *name.split("/"))
        )

    return sorted(names, key=likeness, reverse=True)[:_NEAREST]
