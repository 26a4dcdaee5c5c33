"""The graph of a function, with what the autocast looks for in it: matmuls, and their names."""

import dataclasses
import functools
import os
import re
from typing import NamedTuple

from optax_mp._autocast import origins, primitives
from optax_mp._programs import jaxprs
from optax_mp._programs.graph import Call, Site, Value
from optax_mp._programs.jaxprs import Equation
from optax_mp._programs.tracing import Traced

# The autocast leaves its decisions in a program as named scopes that start with this.
MARK = "autocast:"
# Around the form of a matmul that only a CPU runs, and that no count includes.
CPU_FORM = "autocast's form for a CPU"


class Names(NamedTuple):
    """What `keep` and `lower` search. A name that a matmul lacks is empty."""

    weight: str
    scope: str
    line: str
    other_argument: str  # when both operands are arguments, the one that is less likely the weight
    number: str  # such as "#7", for the eighth matmul of the function that reads no weight


@dataclasses.dataclass(eq=False)
class Matmul:
    """A matmul or a convolution, at one of the places where its program is called."""

    result: Value
    site: Site
    number: int | None = None

    @property
    def operands(self) -> list[Value]:
        return list(self.result.sources[:2])

    @property
    def equation(self) -> Equation:
        return self.result.equation

    @property
    def operations(self) -> int:
        return self.site.trips * jaxprs.dimensions(self.equation).operations

    @property
    def marks(self) -> list[str]:
        return [x.removeprefix(MARK) for x in self.site.scopes if x.startswith(MARK)]

    def names(self) -> Names:
        arguments = filter(None, (x.origin.argument for x in reversed(self.operands)))
        weight, other, *_ = *(x.path for x in sorted(arguments, key=lambda x: x.rank)), "", ""
        scope = "/".join(x for x in self.site.scopes if not x.startswith(MARK))
        # Without its folders, so that a pattern means the same on every machine.
        line = re.sub(r"(:\d+)(:\d+)? \(.*", r"\1", jaxprs.source_line(self.equation))
        number = "" if self.number is None else f"#{self.number}"
        return Names(weight, scope, os.path.basename(line), other, number)


class MatmulGraph(Call):
    @functools.cached_property
    def own_matmuls(self) -> dict[int, Matmul]:
        """The matmuls of this program itself, by the positions of their equations."""
        sites = {i: node.site for i, node in self.own.items() if node.name in jaxprs.MATMULS}
        return {
            position: Matmul(self.own[position].results[0], site)
            for position, site in sites.items()
            if CPU_FORM not in site.scopes
        }

    @functools.cached_property
    def matmuls(self) -> list[Matmul]:
        """All matmuls in their order, with those of inner calls."""
        found = {position: [x] for position, x in self.own_matmuls.items()}
        for position, calls in self.inner.items():
            found[position] = [x for call in calls for x in call.matmuls]
        return [x for position in sorted(found) for x in found[position]]

    def compared(self) -> list[Value]:
        """The operands by which a choice is made. A sort only carries the others along."""
        choices = (x for x in self.walk() if x.name in primitives.CHOICES)
        return [x for node in choices for x in node.operands[: node.params.get("num_keys", 1)]]

    def ill_conditioned(self) -> list[Value]:
        nodes = (x for x in self.walk() if primitives.is_ill_conditioned(x.equation))
        return [x for node in nodes for x in node.operands]


def of_function(traced: Traced) -> MatmulGraph:
    call = MatmulGraph(traced.program)
    arguments = zip(traced.inputs, traced.names)
    origins.fill_in(call, [origins.of_argument(x, *name) for x, name in arguments])
    weightless = (x for x in call.matmuls if not any(y.origin.argument for y in x.operands))
    for number, matmul in enumerate(weightless):
        matmul.number = number
    return call
