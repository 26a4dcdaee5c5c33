"""What our transformations do outside a master wrapper, behind a bare `dynamic_loss_scale`."""

import optax

from optax_mp._chains import routes
from optax_mp._chains.enclosing import Surroundings
from optax_mp._chains.protocol import Result, Step, StepFn, Update
from optax_mp._core import chain_states, wiring
from optax_mp._core.trees import replace
from optax_mp._core.updates import select, trainable


def _skipping(step_fn: StepFn, step: Step) -> Result:
    around = Surroundings(step.state)
    if around.has_bare_scaler:
        routes.checked(around)
    if (overflowed := around.required_overflow()) is None:
        return step_fn(step)
    counts = ~overflowed
    zeroed = {path: select(counts, x, 0) for path, x in trainable(step.grads).items()}
    updates, state, _ = step_fn(step._replace(grads=replace(step.grads, zeroed), counts=counts))
    # Adding -0.0 changes no weight, whereas adding 0.0 would turn a -0.0 into 0.0.
    steps = {path: select(counts, x, -0.0) for path, x in trainable(updates).items()}
    return Result(replace(updates, steps), state)


def optimizer(
    init: optax.TransformInitFn, step_fn: StepFn
) -> optax.GradientTransformationExtraArgs:
    """A transformation from an optimizer's step.

    On an overflow it keeps its state, and gives no update.
    """
    return optax.GradientTransformationExtraArgs(init, Update(step_fn, _skipping))


def _clipping(step_fn: StepFn, step: Step) -> Result:
    overflowed = None if step.state is None else Surroundings(step.state).overflowed()
    return step_fn(step._replace(counts=None if overflowed is None else ~overflowed))


def clipper(init: optax.TransformInitFn, step_fn: StepFn) -> optax.GradientTransformationExtraArgs:
    """A transformation from a clipper's step.

    On an overflow it keeps its state, as it would inside the wrapper.
    """
    return optax.GradientTransformationExtraArgs(init, Update(step_fn, _clipping))


def _averaging(step_fn: StepFn, step: Step) -> Result:
    around = Surroundings(step.state)
    wiring.check(around.state)
    overflowed = around.required_overflow() if chain_states.skips_exactly(around.state) else None
    return step_fn(step._replace(counts=None if overflowed is None else ~overflowed))


def average(init: optax.TransformInitFn, step_fn: StepFn) -> optax.GradientTransformationExtraArgs:
    """A transformation from an average's step.

    It keeps its state whenever the optimizer before it does.
    """
    return optax.GradientTransformationExtraArgs(init, Update(step_fn, _averaging))
