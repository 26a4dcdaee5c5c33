"""Masters, loss scales, the overflow check and accumulation, and `mixed_precision`, the wrapper
that joins them.

`wrapper` has the order of a step. It calls `overflow` to check the gradients, `accumulation` to
average them, and `master_step` to run the inner optimizer on float32 masters, through the branch or
the selects of `skipping`.
"""
