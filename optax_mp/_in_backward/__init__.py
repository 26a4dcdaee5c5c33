"""`step_in_backward`: using each gradient where the backward pass makes it, so that they never all
exist.

`planning` looks at a whole traced train step. If a backward `scan` makes the gradients, `layers`
finds the optimizer's work that needs only one layer, and `loops` and `running` move it into the
scan. If the layers are unrolled, `unrolled` reorders the work instead. What depends on all
gradients, such as a global norm, costs one more backward *pass* either way.
"""
