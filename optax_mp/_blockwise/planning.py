"""What `blockwise` will do with a program and with the programs inside it."""

from collections.abc import Iterator
from typing import NamedTuple

from optax_mp._blockwise import choosing, offloading, regions
from optax_mp._blockwise.choosing import Loop, Output
from optax_mp._blockwise.options import Options
from optax_mp._blockwise.regions import Region
from optax_mp._fusion.plans import Attention, Finder
from optax_mp._fusion.support import Kernel
from optax_mp._programs import calls, costs, jaxprs
from optax_mp._programs.graph import Call, Node, Value

_RAISE = "To be told no more, raise max_bytes."
_NO_CHECKPOINT = (
    "blockwise got offload=True, but finds no layer to offload. Put jax.checkpoint around each."
)


class Plan(NamedTuple):
    """The changes to one call of a program. All that it doesn't name runs as it was traced."""

    call: Call
    loops: list[Loop]
    attentions: list[Attention]
    offloaded: dict[Node, list[Value]]  # the inputs of checkpoints that wait on the host
    inner: dict[Node, list["Plan"]]  # for the calls in which something changes
    warnings: list[str]  # those of the inner calls too

    @property
    def changes_nothing(self) -> bool:
        return not (self.loops or self.attentions or self.inner)

    def walk(self) -> Iterator["Plan"]:
        yield self
        yield from (x for plans in self.inner.values() for plan in plans for x in plan.walk())


def _activations(call: Call) -> set[Value]:
    """What follows from a matmul or from a lookup in a table of floats, or goes round a loop."""
    found: set[Value] = set()
    for x in call.all_values():
        is_lookup = (
            x.name == "gather" and x.dtype.kind not in "biu" and len(x.sources[0].shape) == 2
        )
        is_carry = x.name is None and len(x.sources) > 1
        if x.name in jaxprs.MATMULS or is_lookup or is_carry or not found.isdisjoint(x.sources):
            found.add(x)
    return found


def _size(value: Value) -> str:
    return f"which is {value.shape} and takes {costs.bytes_on_a_device(value) / 2**20:,.1f} MiB"


def _why_whole(region: Region, call: Call) -> str | None:
    """Why the region can't run in blocks, as far as that can be seen before any cut is tried."""
    if any(x.is_backward for value in region.large for x in call.readers[value]):
        return "the function takes a gradient itself. Put blockwise around the loss, inside that."
    if region.goes_on:
        line = region.goes_on.source_line
        return f"the matmul at {line} reads it, and gives no smaller result. {_RAISE}"
    if not region.large.isdisjoint(call.outputs):
        return (
            "the function returns it, or a checkpoint, a loop or a branch does. Reduce it to what "
            "you need, such as the loss, before that."
        )
    return None


def _why_stuck(node: Node) -> str:
    if node.name in jaxprs.CUSTOM_DERIVATIVES:
        return (
            f"the custom derivative at {node.source_line} isn't known to be linear and to keep "
            "the rows apart. Leave the derivative to JAX, or apply the rule to a smaller array."
        )
    return (
        f"{node.name} at {node.source_line} can't run on some rows alone. Apply it after the "
        "reduction, or write it with elementwise operations."
    )


class Planner:
    def __init__(self, whole: Call, max_bytes: float, kernel: Kernel | None, offload: bool) -> None:
        self._max_bytes, self._activations, self._offload = max_bytes, _activations(whole), offload
        self._finder = Finder(max_bytes, kernel)

    def whole(self, call: Call) -> Plan:
        """The plan for the user's function."""
        plan = self.plan(call)
        plan.warnings.extend(self._finder.warnings())
        if self._offload and not any(x.offloaded for x in plan.walk()):
            plan.warnings.append(_NO_CHECKPOINT)
        return plan

    def _outputs(self, region: Region, call: Call) -> dict[Node, Output] | str:
        """How the region's outputs run, or why they can't."""
        if reason := _why_whole(region, call):
            return reason
        if not region.outputs:
            return {}
        options = Options(region, call.nodes, self._activations)
        if obstacle := options.obstacle():
            return _why_stuck(obstacle)
        outputs = choosing.cheapest(options, self._max_bytes, self._activations)
        return outputs or f"blocks would need as much memory as they save. {_RAISE}"

    def _whole_masks(self, read: list[Value]) -> Iterator[str]:
        for value in (x.viewed() for x in read if x not in self._activations):
            is_large = value.node and costs.bytes_on_a_device(value) > self._max_bytes
            if value.node and is_large and value.dtype.kind in "biu":
                yield (
                    f"blockwise leaves the mask at {value.node.source_line} whole, {_size(value)}. "
                    "Make it where it is used, by comparing positions or labels."
                )

    def plan(self, call: Call) -> Plan:
        outputs: dict[Node, Output] = {}
        own, warnings = list(self._finder.in_call(call)), []
        for region in regions.find(call, self._max_bytes, {x for y in own for x in y.matmuls}):
            found = self._outputs(region, call)
            if isinstance(found, dict):
                outputs |= found
                continue
            # Only for logits and scores. A layer's activations are large too, but never get small.
            warnings += [
                f"blockwise leaves the result of the matmul at {x.source_line} whole, "
                f"{_size(x.results[0])}: {found}"
                for x in region.matmuls
                if regions.expands(x) and not x.is_backward
            ][:1]
        loops = (
            choosing.loops(call.nodes, outputs, self._max_bytes, self._activations)
            if outputs
            else []
        )
        read = [x.value for loop in loops for x in loop.piece.reads]
        warnings += self._whole_masks(read + [x for each in own for x in each.mask_inputs.leaves])
        sliced = {step.node for loop in loops for step in loop.piece.steps}
        inner, offloaded = {}, {}
        for node in call.nodes:
            if node.calls and node.kind in calls.ENTERED and node not in sliced:
                plans = list(map(self.plan, node.calls))
                warnings += [x for plan in plans for x in plan.warnings]
                if self._offload and (
                    inputs := offloading.inputs_of(node, call, self._activations)
                ):
                    offloaded[node] = inputs
                if node in offloaded or not all(x.changes_nothing for x in plans):
                    inner[node] = plans
        return Plan(call, loops, own, offloaded, inner, list(dict.fromkeys(warnings)))
